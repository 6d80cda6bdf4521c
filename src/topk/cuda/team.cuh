// A team is the blocks that read one row: a single block, or a cluster. Its first block is the
// leader, and collects the candidates.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "topk/route.hpp"

namespace kvferry::detail::topk {

constexpr std::uint32_t kLeader = 0;

struct SingleBlock {
  static constexpr std::uint32_t kMaxSize = 1;

  static __device__ __forceinline__ std::uint32_t size() { return 1; }
  static __device__ __forceinline__ std::uint32_t rank() { return 0; }
  static __device__ __forceinline__ std::uint32_t team_index() { return blockIdx.x; }
  /// `count` divided by the size, and rounded up.
  static __device__ __forceinline__ std::uint32_t share_of(std::uint32_t count) { return count; }

  /// The address of another block's copy of something in shared memory.
  template <typename T>
  static __device__ __forceinline__ T* address_in(std::uint32_t /*rank*/, T* own) {
    return own;
  }

  /// The two halves of a team-wide barrier. With `publishes`, `arrive` releases this warp's writes.
  static __device__ __forceinline__ void arrive(bool /*publishes*/) {}
  static __device__ __forceinline__ void wait() {}
  static __device__ __forceinline__ void sync() { __syncthreads(); }
};

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900

/// Its size is even.
struct BlockCluster {
  static constexpr std::uint32_t kMaxSize = kLargestCluster;

  static __device__ __forceinline__ std::uint32_t size() { return __clusterSizeInBlocks(); }
  static __device__ __forceinline__ std::uint32_t rank() { return __clusterRelativeBlockRank(); }
  static __device__ __forceinline__ std::uint32_t team_index() { return __clusterIdx().x; }
  static __device__ __forceinline__ std::uint32_t share_of(std::uint32_t count) {
    // Faster than dividing integers. Up to 2^16, the half outweighs the quotient's error.
    const float above = static_cast<float>(count + size()) - 0.5F;
    return static_cast<std::uint32_t>(__fdividef(above, static_cast<float>(size())));
  }

  template <typename T>
  static __device__ __forceinline__ T* address_in(std::uint32_t rank, T* own) {
    return static_cast<T*>(__cluster_map_shared_rank(own, rank));
  }

  static __device__ __forceinline__ void arrive(bool publishes) {
    if (publishes) {
      __cluster_barrier_arrive();
    } else {
      __cluster_barrier_arrive_relaxed();
    }
  }
  static __device__ __forceinline__ void wait() { __cluster_barrier_wait(); }
  static __device__ __forceinline__ void sync() {
    arrive(true);
    wait();
  }
};

#else

// Never launched: the router is told that there are no clusters.
struct BlockCluster : SingleBlock {};

#endif

}  // namespace kvferry::detail::topk
