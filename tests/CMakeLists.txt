# Caches with an oracle, and protocols joined in memory. It needs no GoogleTest.
add_library(kvferry_ranks STATIC support/network.cpp support/rank.cpp support/scenario.cpp
  support/transport_peer.cpp)
kvferry_warnings(kvferry_ranks)
kvferry_unity_by_folder(kvferry_ranks)
target_include_directories(kvferry_ranks PUBLIC .)
target_link_libraries(kvferry_ranks PUBLIC kvferry_core)

if(KVFERRY_SANITIZE MATCHES "fuzzer")
  add_executable(fuzzer transfer/protocol/fuzzer.cpp)
  target_link_libraries(fuzzer PRIVATE kvferry_ranks)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
  return()
endif()

add_subdirectory(transfer/protocol/simulator)

# The system's GoogleTest, or else a download.
include(FetchContent)
set(INSTALL_GTEST OFF)
FetchContent_Declare(GTest SYSTEM
  URL https://github.com/google/googletest/archive/refs/tags/v1.17.0.tar.gz
  FIND_PACKAGE_ARGS 1.12)
FetchContent_MakeAvailable(GTest)
include(GoogleTest)

add_executable(kvferry_tests
  support/checks.cpp
  support/decoding.cpp
  support/scores.cpp
  runtime/runtime_test.cpp
  layout/plan_test.cpp
  layout/readiness_test.cpp
  layout/validation_test.cpp
  copy/checksum_test.cpp
  copy/copy_test.cpp
  copy/executor_test.cpp
  copy/host_test.cpp
  copy/packing_test.cpp
  copy/segments_test.cpp
  staging/arena_test.cpp
  transport/address_test.cpp
  transport/ipc/fd_server_test.cpp
  transport/ucx/rdma_host_test.cpp
  transfer/agent/lane_trial_test.cpp
  transfer/agent/transport_test.cpp
  transfer/protocol/lending_test.cpp
  transfer/agent/agent_test.cpp
  transfer/protocol/faults_test.cpp
  transfer/protocol/overlap_test.cpp
  transfer/protocol/packing_test.cpp
  transfer/protocol/path_choice_test.cpp
  transfer/protocol/protocol_test.cpp
  transfer/protocol/sharing_test.cpp
  transfer/agent/threads_test.cpp
  store/schema/page_region_test.cpp
  store/index/index_test.cpp
  store/rpc/server_test.cpp
  store/client/packing_test.cpp
  store/client/store_test.cpp
  store/disk/disk_test.cpp
  store/disk/faulty_disk_test.cpp
  store/cluster/cluster_test.cpp
  compatibility/wire_test.cpp
  topk/route_test.cpp
  topk/topk_test.cpp
  sparse/hot_cache_test.cpp)
if(KVFERRY_HAS_CUDA)
  target_sources(kvferry_tests PRIVATE runtime/cuda/check_test.cpp)
endif()
kvferry_warnings(kvferry_tests)
kvferry_unity_by_folder(kvferry_tests)
target_compile_definitions(kvferry_tests PRIVATE KVFERRY_TESTS_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}")
target_link_libraries(kvferry_tests PRIVATE kvferry_ranks GTest::gtest_main)

# Tests that need a GPU have "Gpu" in their names, and skip themselves without one.
gtest_discover_tests(kvferry_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES PROPERTIES TIMEOUT 300)

# It stands in for the driver, so it is a program of its own.
if(KVFERRY_HAS_CUDA)
  add_executable(kvferry_driver_tests runtime/cuda/driver_test.cpp)
  kvferry_warnings(kvferry_driver_tests)
  target_link_libraries(kvferry_driver_tests PRIVATE kvferry_core GTest::gtest_main)
  target_link_options(kvferry_driver_tests PRIVATE LINKER:--wrap=cudaGetDriverEntryPointByVersion)
  gtest_discover_tests(kvferry_driver_tests DISCOVERY_MODE PRE_TEST)
endif()

# Its headers stand in for CUDA's, so it is a program of its own. ASan cannot follow its fibers.
if(NOT KVFERRY_SANITIZE OR KVFERRY_SANITIZE STREQUAL "thread")
  add_executable(kvferry_emulated_tests
    support/scores.cpp emulator/fibers.cpp support/decoding.cpp emulator/sparse_test.cpp
    emulator/packing_test.cpp emulator/topk_test.cpp)
  set_target_properties(kvferry_emulated_tests PROPERTIES UNITY_BUILD OFF)
  target_include_directories(kvferry_emulated_tests PRIVATE emulator .)
  target_compile_options(kvferry_emulated_tests PRIVATE -O1 -fno-strict-aliasing)
  target_link_libraries(kvferry_emulated_tests PRIVATE kvferry_ranks GTest::gtest_main)
  gtest_discover_tests(kvferry_emulated_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_TYPES)
endif()
if(KVFERRY_SANITIZE STREQUAL "thread")
  add_executable(kvferry_threaded_tests support/checks.cpp
    store/rpc/server_test.cpp store/client/store_test.cpp store/disk/faulty_disk_test.cpp
    store/cluster/cluster_test.cpp
    transfer/agent/agent_test.cpp transfer/agent/threads_test.cpp
    transfer/agent/transport_test.cpp)
  kvferry_unity_by_folder(kvferry_threaded_tests)
  target_link_libraries(kvferry_threaded_tests PRIVATE kvferry_ranks GTest::gtest_main)
  target_sources(kvferry_emulated_tests PRIVATE emulator/races_test.cpp)
  set_source_files_properties(emulator/fibers.cpp PROPERTIES
    COMPILE_OPTIONS -fno-sanitize=thread COMPILE_DEFINITIONS KVFERRY_CHECK_RACES)
endif()
