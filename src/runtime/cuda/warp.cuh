// Warp constants and thread coordinates for all kernels.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace kvferry::detail {

constexpr std::uint32_t kWarpSize = 32;
constexpr std::uint32_t kAllLanes = ~0U;

__device__ __forceinline__ std::uint32_t lane_id() { return threadIdx.x % kWarpSize; }
__device__ __forceinline__ std::uint32_t warp_id() { return threadIdx.x / kWarpSize; }

}  // namespace kvferry::detail
