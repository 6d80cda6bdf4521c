if(KVFERRY_HAS_CUDA)
  # They sweep the kernels' shapes. Build them by name, when tuning for a new GPU.
  add_executable(tune_copy EXCLUDE_FROM_ALL tune_copy.cu)
  target_link_libraries(tune_copy PRIVATE kvferry_core)
  add_executable(tune_topk EXCLUDE_FROM_ALL tune_topk.cu baselines/cuda/read_floor.cu)
  target_include_directories(tune_topk PRIVATE .)
  target_link_libraries(tune_topk PRIVATE kvferry_core)
endif()
