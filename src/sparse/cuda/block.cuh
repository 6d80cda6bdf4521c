// Helpers that the hot cache's kernels share.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "copy/cuda/words.cuh"
#include "runtime/cuda/ptx.cuh"
#include "sparse/calls.hpp"

namespace kvferry::detail::sparse {

/// With programmatic dependent launch, a kernel may start while the previous kernel still runs.
/// Before this call, a kernel may only prefetch, and touch its shared memory and constant data.
__device__ __forceinline__ void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

/// Lets the next kernel start early, which must then call `await_earlier_kernels`. So a call's last
/// kernel must not use this: an engine's kernel may read a fetch's result before it waits.
__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

__device__ __forceinline__ void count(Counters::Count& counter, std::uint32_t amount) {
  if (amount != 0) atomicAdd(&counter, Counters::Count{amount});
}

/// Whether an earlier request occupies `seat`. Each of the `threads` threads checks only some of
/// the requests, so the caller must OR the results over the block.
__device__ __forceinline__ bool seat_taken_earlier(const DecodeStep& step, std::uint32_t request,
                                                   std::int64_t seat, std::uint32_t threads) {
  bool taken = false;
  if (step.seats.item_bytes == 0) return taken;
  for (std::uint32_t other = threadIdx.x; other < request; other += threads)
    taken |= step.occupies(other, seat);
  return taken;
}

}  // namespace kvferry::detail::sparse
