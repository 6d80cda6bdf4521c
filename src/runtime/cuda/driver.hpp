// Access to the CUDA driver API without linking against it.
#pragma once

#include <cuda.h>

#include "runtime/cuda/check.hpp"

namespace kvferry::detail::gpu {

constexpr unsigned kOldestDriver = 12080;

/// Driver functions are looked up at run time, so that the library loads where there is no driver.
template <typename Function, unsigned AbiVersion = 12000>
Function* entry_point(const char* name) {
  static_assert(AbiVersion <= kOldestDriver,
                "a driver refuses any version above its own, which the toolkit's may be");
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, AbiVersion, cudaEnableDefault),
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
