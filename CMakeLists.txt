cmake_minimum_required(VERSION 3.25.2) # The first that knows nvcc's C++20.
project(kvferry VERSION 0.2.0 LANGUAGES CXX)

include(GNUInstallDirs)

set(KVFERRY_CUDA AUTO CACHE STRING "Build the GPU back end: ON, OFF, or AUTO if nvcc is found")
set(KVFERRY_SANITIZE "" CACHE STRING "Sanitizers for host code, such as address,undefined")
option(KVFERRY_PYTHON "Build the Python extension" OFF)
option(KVFERRY_DEVELOP "Build tests, benchmarks and examples" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

include(cmake/toolchain.cmake)
include(cmake/openssl.cmake)
include(cmake/ucx.cmake)
include(cmake/nixl.cmake)

add_subdirectory(src)

if(KVFERRY_PYTHON)
  add_subdirectory(python)
endif()

if(KVFERRY_DEVELOP)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
  add_subdirectory(examples)
endif()
