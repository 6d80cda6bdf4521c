// Warp constants and thread coordinates for all kernels.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#error "kvferry supports GPUs of compute capability 8.0 or later; leave older ones out of CUDAARCHS"
#endif

namespace kvferry::detail {

constexpr std::uint32_t kWarpSize = 32;
constexpr std::uint32_t kAllLanes = ~0U;

__device__ __forceinline__ std::uint32_t lane_id() { return threadIdx.x % kWarpSize; }
__device__ __forceinline__ std::uint32_t warp_id() { return threadIdx.x / kWarpSize; }

}  // namespace kvferry::detail
