execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

add_subdirectory("${PROJECT_SOURCE_DIR}/bench/baselines" baselines)

nanobind_add_module(_core NB_SUPPRESS_WARNINGS NOMINSIZE
  bindings/arrays.cpp
  bindings/bench.cpp
  bindings/borrowed.cpp
  bindings/copy.cpp
  bindings/layout.cpp
  bindings/module.cpp
  bindings/operands.cpp
  bindings/sparse.cpp
  bindings/store.cpp
  bindings/topk.cpp
  bindings/transfer.cpp)
kvferry_warnings(_core)
kvferry_unity_by_folder(_core)
target_link_libraries(_core PRIVATE kvferry_baselines kvferry_core)
target_compile_definitions(_core PRIVATE KVFERRY_VERSION="${PROJECT_VERSION}")
# The host program has a CUDA runtime of its own, and the two must not meet.
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)

if(SKBUILD)
  install(TARGETS _core DESTINATION kvferry)
endif()
