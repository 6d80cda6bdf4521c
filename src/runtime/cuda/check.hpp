// Error checks and handle conversions for CUDA runtime calls.
#pragma once

#include <cuda_runtime_api.h>

#include "kvferry/device.hpp"
#include "runtime/require.hpp"

namespace kvferry::detail::gpu {

/// What to add to CUDA's own text for `status`.
inline const char* advice_for(cudaError_t status) {
  return status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction
             ? "; kvferry supports GPUs of compute capability 8.0 or later, such as the A100, L4, "
               "H100 and B200, if CUDAARCHS did not leave them out of its build"
             : "";
}

/// Throws unless `status` is success. `doing...` completes the message "CUDA could not ...".
template <typename... Parts>
void check(cudaError_t status, const Parts&... doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears the error, which the next launch would otherwise report again.
  fail(ErrorCode::system, "CUDA could not ", doing..., ": ", cudaGetErrorString(status),
       advice_for(status));
}

inline cudaStream_t native(Stream stream) { return static_cast<cudaStream_t>(stream.handle); }

}  // namespace kvferry::detail::gpu
