// What the hot cache's kernels share.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "copy/cuda/words.cuh"
#include "runtime/cuda/ptx.cuh"
#include "sparse/work.hpp"

namespace kvferry::detail::sparse {

/// A kernel may be started while the one before it runs. Until this call it may touch only its
/// shared memory and what never changes, and prefetch.
__device__ __forceinline__ void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

/// Only start: it still has to await this one.
__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

__device__ __forceinline__ void count(Counters::Count& counter, std::uint32_t amount) {
  if (amount != 0) atomicAdd(&counter, Counters::Count{amount});
}

/// Whether an earlier request is in that seat, among those that this thread of `threads` looks at.
__device__ __forceinline__ bool seat_taken_earlier(const DecodeStep& step, std::uint32_t request,
                                                   std::int64_t seat, std::uint32_t threads) {
  bool taken = false;
  if (step.seats.item_bytes == 0) return taken;
  for (std::uint32_t other = threadIdx.x; other < request; other += threads)
    taken |= step.occupies(other, seat);
  return taken;
}

}  // namespace kvferry::detail::sparse
