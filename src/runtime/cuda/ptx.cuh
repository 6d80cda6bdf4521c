// Inline PTX: a warp scan, which the compiler would make twice as long, and a prefetch.
#pragma once

#include <cstdint>

#include "runtime/cuda/warp.cuh"

namespace kvferry::detail {

/// The inclusive prefix sum of `value` over the warp's lanes.
__device__ __forceinline__ std::uint32_t warp_scan(std::uint32_t value) {
#pragma unroll
  for (std::uint32_t step = 1; step < kWarpSize; step *= 2) {
    asm volatile(
        "{ .reg .pred p; .reg .u32 t; shfl.sync.up.b32 t|p, %0, %1, 0, -1; @p add.u32 %0, %0, t; }"
        : "+r"(value)
        : "r"(step));
  }
  return value;
}

__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace kvferry::detail
