// A team is the blocks that read one row: a single block, or a cluster. Its first block is the
// leader, and collects the candidates.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace kvferry::detail::topk {

constexpr std::uint32_t kLeader = 0;

struct SingleBlock {
  static __device__ __forceinline__ std::uint32_t size() { return 1; }
  static __device__ __forceinline__ std::uint32_t rank() { return 0; }
  static __device__ __forceinline__ std::uint32_t team_index() { return blockIdx.x; }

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

struct BlockCluster {
  static __device__ __forceinline__ std::uint32_t size() { return __clusterSizeInBlocks(); }
  static __device__ __forceinline__ std::uint32_t rank() { return __clusterRelativeBlockRank(); }
  static __device__ __forceinline__ std::uint32_t team_index() { return __clusterIdx().x; }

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
