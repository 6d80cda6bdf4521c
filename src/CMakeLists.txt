set(sources
  runtime/matrix_view.cpp
  runtime/buffer.cpp
  runtime/completions.cpp
  runtime/context_pool.cpp
  runtime/cpu/thread_pool.cpp
  runtime/os/doorbell.cpp
  runtime/stream_event.cpp
  runtime/handle_state.cpp
  runtime/progress.cpp
  layout/axes.cpp
  layout/cache.cpp
  layout/cache_data.cpp
  layout/election.cpp
  layout/plan.cpp
  layout/readiness.cpp
  layout/span_data.cpp
  layout/spec.cpp
  layout/strides.cpp
  layout/summary.cpp
  copy/buffer_map.cpp
  copy/copy.cpp
  copy/copy_segments.cpp
  copy/cpu/run_plan.cpp
  copy/cpu/run_segments.cpp
  copy/cpu/strided.cpp
  copy/cpu/sum_cells.cpp
  copy/executor.cpp
  copy/host_plan.cpp
  copy/host_device_copy.cpp
  copy/pinned_memory.cpp
  copy/policy.cpp
  copy/segment_methods.cpp
  copy/upload.cpp
  staging/arena.cpp
  staging/buddy.cpp
  staging/credits.cpp
  transport/address.cpp
  transport/ipc/exporter.cpp
  transport/tcp/inherited_sockets.cpp
  transport/ipc/process_identity.cpp
  transport/ipc/fd_server.cpp
  transport/ipc/mapping.cpp
  transport/nixl/nixl_agent.cpp
  transport/nixl/nixl_api.cpp
  transport/nixl/nixl_reads.cpp
  transport/nixl/nixl_transport.cpp
  transport/tcp/socket_owner.cpp
  transport/ucx/ucx_api.cpp
  transport/ucx/ucx_settings.cpp
  transport/ucx/ucx_transport.cpp
  transport/ucx/ucx_worker.cpp
  runtime/os/unix_socket.cpp
  transfer/agent/agent.cpp
  transfer/agent/driver.cpp
  transfer/agent/mailbox.cpp
  transfer/agent/mapper.cpp
  transfer/protocol/messages.cpp
  transfer/agent/monitor.cpp
  transfer/protocol/peer_caches.cpp
  transfer/protocol/protocol.cpp
  transfer/protocol/receiver.cpp
  transfer/protocol/receiver_work.cpp
  transfer/protocol/routes.cpp
  transfer/protocol/sender.cpp
  transfer/protocol/sender_work.cpp
  store/index/interner.cpp
  store/schema/cells.cpp
  store/schema/checks.cpp
  store/index/write_reservation.cpp
  store/index/coverage.cpp
  store/schema/digests.cpp
  store/tier/disk_folder.cpp
  store/tier/disk_tier.cpp
  store/index/free_space.cpp
  store/index/index.cpp
  store/service/store_core.cpp
  store/schema/keys.cpp
  store/tier/label.cpp
  store/client/job_thread.cpp
  store/client/operation.cpp
  store/index/plane_demand.cpp
  store/client/page_plan.cpp
  store/index/page_table.cpp
  store/client/pinner.cpp
  store/schema/pool.cpp
  store/tier/promotion.cpp
  store/client/put.cpp
  store/tier/recovery.cpp
  store/rpc/remote_service.cpp
  store/client/restore.cpp
  store/rpc/server.cpp
  store/service/local_service.cpp
  store/client/store.cpp
  store/tier/tiering.cpp
  topk/cpu/loops.cpp
  topk/cpu/select.cpp
  topk/domain_plan.cpp
  topk/partitions.cpp
  topk/problem.cpp
  topk/route.cpp
  topk/topk.cpp
  sparse/cpu/backend.cpp
  sparse/hot_cache.cpp
  sparse/hot_rows.cpp
  sparse/pairing.cpp)
if(KVFERRY_HAS_CUDA)
  list(APPEND sources runtime/cuda/gpu.cpp runtime/cuda/host_memory.cpp runtime/cuda/partition.cpp
    runtime/cuda/sharing.cpp copy/cuda/launch.cu topk/cuda/launch.cu sparse/cuda/launch.cu)
else()
  list(APPEND sources runtime/cpu/no_gpu.cpp copy/cpu/no_launch.cpp topk/cpu/no_launch.cpp
    sparse/cpu/no_launch.cpp)
endif()

# Everything, private parts included: for the shared library, the Python extension and the tests.
add_library(kvferry_core STATIC ${sources})
kvferry_warnings(kvferry_core)
kvferry_unity_by_folder(kvferry_core)
target_include_directories(kvferry_core PUBLIC "${PROJECT_SOURCE_DIR}/include" .)
target_include_directories(kvferry_core SYSTEM PUBLIC "${KVFERRY_UCX_INCLUDE_DIR}")
target_link_libraries(kvferry_core PUBLIC Threads::Threads OpenSSL::Crypto ${CMAKE_DL_LIBS})
# The simulator's planted faults take the place of these objects.
set_source_files_properties(staging/credits.cpp transfer/protocol/receiver.cpp transfer/protocol/receiver_work.cpp
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
set_source_files_properties(transport/ucx/ucx_api.cpp PROPERTIES
  COMPILE_DEFINITIONS "KVFERRY_UCX_LIBRARY=\"${KVFERRY_UCX_LIBRARY}\"")
set_source_files_properties(transport/nixl/nixl_api.cpp PROPERTIES
  COMPILE_DEFINITIONS "KVFERRY_NIXL_LIBRARY=\"${KVFERRY_NIXL_LIBRARY}\"")
if(KVFERRY_HAS_CUDA)
  target_link_libraries(kvferry_core PUBLIC CUDA::cudart_static)
endif()

if(SKBUILD)
  return()
endif()

# Exports only the public interface, and needs neither CUDA nor UCX to link against.
add_library(kvferry SHARED)
add_library(kvferry::kvferry ALIAS kvferry)
target_sources(kvferry PRIVATE $<TARGET_OBJECTS:kvferry_core>)
target_link_libraries(kvferry PRIVATE kvferry_core)
target_compile_features(kvferry PUBLIC cxx_std_20)
target_include_directories(kvferry PUBLIC
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>"
  "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
set_target_properties(kvferry PROPERTIES
  LINKER_LANGUAGE CXX VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

include(CMakePackageConfigHelpers)
set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/kvferry")
write_basic_package_version_file(kvferry-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS kvferry EXPORT kvferry-targets)
install(DIRECTORY "${PROJECT_SOURCE_DIR}/include/kvferry" TYPE INCLUDE)
install(EXPORT kvferry-targets NAMESPACE kvferry:: DESTINATION "${package_dir}")
install(FILES
  "${PROJECT_SOURCE_DIR}/cmake/kvferry-config.cmake"
  "${CMAKE_CURRENT_BINARY_DIR}/kvferry-config-version.cmake"
  DESTINATION "${package_dir}")
