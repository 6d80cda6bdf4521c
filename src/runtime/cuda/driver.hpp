#pragma once

#include <cuda.h>

#include "runtime/cuda/check.hpp"

namespace kvferry::detail::gpu {

/// Driver functions are looked up at run time, so that the library loads where there is no driver.
template <typename Function>
Function* entry_point(const char* name, unsigned abi_version = 12000) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, abi_version, cudaEnableDefault),
        "load the driver");
  if (function == nullptr) fail(ErrorCode::system, "the CUDA driver lacks ", name);
  return reinterpret_cast<Function*>(function);
}

}  // namespace kvferry::detail::gpu
