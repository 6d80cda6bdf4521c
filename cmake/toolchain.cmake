# Compilers and their flags. Sets KVFERRY_HAS_CUDA.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Threads REQUIRED)

set(KVFERRY_HAS_CUDA OFF)
if(KVFERRY_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
      set(CMAKE_CUDA_ARCHITECTURES 80-real 90-real 100)
    endif()
    find_package(CUDAToolkit 12.8)
  endif()
  if(CMAKE_CUDA_COMPILER AND CUDAToolkit_FOUND)
    set(CMAKE_CUDA_STANDARD 20)
    set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
    enable_language(CUDA)
    set(KVFERRY_HAS_CUDA ON)
  elseif(NOT KVFERRY_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "KVFERRY_CUDA is ${KVFERRY_CUDA}, but no nvcc of CUDA 12.8 or later was found")
  endif()
endif()
message(STATUS "kvferry: GPU back end ${KVFERRY_HAS_CUDA}")

if(KVFERRY_SANITIZE)
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=${KVFERRY_SANITIZE};-fno-sanitize-recover=all>")
  add_link_options(-fsanitize=${KVFERRY_SANITIZE})
endif()

function(kvferry_warnings target)
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wconversion;-Wshadow>"
    # GCC raises these two falsely inside std::variant and std::string.
    "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-maybe-uninitialized;-Wno-restrict>")
endfunction()
