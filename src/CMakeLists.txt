file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" *.cpp *.cu)
# The files cpu/no_*.cpp stand in for the cuda/ folders.
if(KVFERRY_HAS_CUDA)
  list(FILTER sources EXCLUDE REGEX "/cpu/no_")
else()
  list(FILTER sources EXCLUDE REGEX "/cuda/")
endif()

# Everything, private parts included: for the shared library, the Python extension and the tests.
add_library(kvferry_core STATIC ${sources})
kvferry_warnings(kvferry_core)
kvferry_unity_by_folder(kvferry_core)
target_include_directories(kvferry_core PUBLIC "${PROJECT_SOURCE_DIR}/include" .)
target_include_directories(kvferry_core SYSTEM PUBLIC "${KVFERRY_UCX_INCLUDE_DIR}")
target_link_libraries(kvferry_core PUBLIC Threads::Threads OpenSSL::SSL OpenSSL::Crypto ${CMAKE_DL_LIBS})
# The simulator plants faults by linking its own copy of one of these objects, so each stays apart.
set_source_files_properties(staging/credits.cpp transfer/protocol/receiver/chunk_receiver.cpp
  transfer/protocol/receiver/receive_slots.cpp
  transfer/protocol/receiver/receive_table.cpp transfer/protocol/receiver/receiver.cpp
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
