// Access to the CUDA driver API without linking against it.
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

inline void check_driver(CUresult status, const char* doing) {
  if (status == CUDA_SUCCESS) return;
  const char* text = "unknown error";
  entry_point<decltype(cuGetErrorString)>("cuGetErrorString")(status, &text);
  fail(ErrorCode::system, "CUDA could not ", doing, ": ", text);
}

}  // namespace kvferry::detail::gpu
