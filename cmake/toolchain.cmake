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
  # CMake itself would miss a toolkit that is installed but not on the PATH.
  if(NOT DEFINED CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
    find_program(nvcc nvcc PATHS "$ENV{CUDA_HOME}/bin" "$ENV{CUDA_PATH}/bin" /usr/local/cuda/bin NO_CACHE)
    if(nvcc)
      set(ENV{CUDACXX} "${nvcc}")
    endif()
  endif()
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
    # GCC raises the first two falsely inside std::variant and std::string, and the last in a unity build.
    "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-maybe-uninitialized;-Wno-restrict;-Wno-subobject-linkage>")
endfunction()

# With CMAKE_UNITY_BUILD, each top folder's C++ files are compiled as one, in a third of the time.
function(kvferry_unity_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    if(NOT source MATCHES "/cuda/" AND source MATCHES "^([a-z]+)/.*\\.cpp$")
      set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${CMAKE_MATCH_1})
    endif()
  endforeach()
endfunction()
