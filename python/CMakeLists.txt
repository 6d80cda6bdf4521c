execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

add_subdirectory("${PROJECT_SOURCE_DIR}/bench/baselines" baselines)

function(kvferry_add_module name)
  nanobind_add_module(${name} NB_SUPPRESS_WARNINGS NOMINSIZE ${ARGN})
  kvferry_warnings(${name})
  # Hide the static CUDA runtime's symbols: the host program loads its own copy.
  target_link_options(${name} PRIVATE LINKER:--exclude-libs,ALL)
endfunction()

kvferry_add_module(_core
  bindings/arrays.cpp
  bindings/borrowed.cpp
  bindings/copy.cpp
  bindings/layout.cpp
  bindings/module.cpp
  bindings/object_store.cpp
  bindings/operands.cpp
  bindings/sparse.cpp
  bindings/store.cpp
  bindings/topk.cpp
  bindings/transfer.cpp)
kvferry_unity_by_folder(_core)
target_link_libraries(_core PRIVATE kvferry_core)
target_compile_definitions(_core PRIVATE KVFERRY_VERSION="${PROJECT_VERSION}")

kvferry_add_module(_baselines bindings/baselines_module.cpp)
target_link_libraries(_baselines PRIVATE kvferry_baselines)

if(SKBUILD)
  nanobind_add_stub(_core_stub MODULE _core OUTPUT _core.pyi INCLUDE_PRIVATE
    PYTHON_PATH $<TARGET_FILE_DIR:_core> DEPENDS _core)
  install(TARGETS _core _baselines DESTINATION kvferry)
  install(FILES "${CMAKE_CURRENT_BINARY_DIR}/_core.pyi" DESTINATION kvferry)
endif()
