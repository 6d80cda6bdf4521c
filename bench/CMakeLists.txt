if(KVFERRY_HAS_CUDA)
  # Sweeps the copy kernel's shape. Build it by name, when tuning for a new GPU.
  add_executable(tune_copy EXCLUDE_FROM_ALL tune_copy.cu)
  target_link_libraries(tune_copy PRIVATE kvferry_core)
endif()
