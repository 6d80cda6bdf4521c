# What `kvferry bench` compares kvferry with. Linked into kvferry._baselines, not into the library.
add_library(kvferry_baselines STATIC
  host_fragments.cpp local.cpp nixl_wire.cpp pointer_list.cpp ucx_wire.cpp)
if(KVFERRY_HAS_CUDA)
  target_sources(kvferry_baselines PRIVATE
    cuda/gather_kernel.cu cuda/list_kernel.cu cuda/read_floor.cu)
else()
  target_sources(kvferry_baselines PRIVATE cpu/no_kernels.cpp)
endif()
kvferry_warnings(kvferry_baselines)
set_target_properties(kvferry_baselines PROPERTIES UNITY_BUILD OFF)
target_include_directories(kvferry_baselines PUBLIC ..)
target_link_libraries(kvferry_baselines PUBLIC kvferry_core)
