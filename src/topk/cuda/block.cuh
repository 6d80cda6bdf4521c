// Block-wide primitives for top-k: the histogram's scan, and a min/max reduction.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "runtime/cuda/ptx.cuh"
#include "topk/cuda/ptx.cuh"
#include "topk/route.hpp"

namespace kvferry::detail::topk {

// NOLINTBEGIN(*-avoid-c-arrays): std::array's members are not device functions.

/// How many thresholds are tried on a long row before falling back to selecting from the whole row.
constexpr std::uint32_t kAttempts = 4;

/// The histogram bin that holds a wanted rank.
struct alignas(16) Cut {
  std::uint32_t bin;
  std::uint32_t before;  ///< The number of items in better bins, including those of earlier rounds.
  std::uint32_t count;
};

/// The state at the start of a block's shared memory. All threads must call each method together.
template <std::uint32_t Threads>
struct BlockState {
  static constexpr std::uint32_t kThreads = Threads;
  static constexpr std::uint32_t kWarps = Threads / kWarpSize;
  static constexpr std::uint32_t kBins = 4 * Threads;
  static constexpr std::uint32_t kBinBits = __builtin_ctz(kBins);

  /// The histogram, best bin first, followed by one dummy bin for each lane, which is never read.
  alignas(16) std::uint32_t bins[kBins + kWarpSize];
  uint2 bounds[kWarpSize];
  std::uint32_t totals[kWarpSize];
  Cut cut;
  /// The number of candidates found in each attempt.
  std::uint32_t passed[kAttempts];

  /// Zeroes the histogram. A barrier must separate this call from any use of the bins.
  __device__ __forceinline__ void clear() { own_bins() = make_uint4(0, 0, 0, 0); }

  /// Replaces the counts by their exclusive prefix sums plus `base`, and returns the bin that holds
  /// the item of 1-based `rank`. Starts and ends with a barrier.
  __device__ __forceinline__ Cut scan(std::uint32_t base, std::uint32_t rank) {
    __syncthreads();
    const uint4 counts = own_bins();
    const std::uint32_t sum = counts.x + counts.y + counts.z + counts.w;
    const std::uint32_t through = warp_scan(sum);
    if (lane_id() == kWarpSize - 1) totals[warp_id()] = through;
    __syncthreads();
    const std::uint32_t end =
        base + through +
        __reduce_add_sync(kAllLanes, lane_id() < warp_id() ? totals[lane_id()] : 0);
    const uint4 starts =
        make_uint4(end - sum, end - sum + counts.x, end - counts.w - counts.z, end - counts.w);
    own_bins() = starts;
    if (starts.x < rank && rank <= end) {
      Cut found{.bin = 4 * threadIdx.x, .before = starts.x, .count = counts.x};
      if (starts.y < rank)
        found = {.bin = 4 * threadIdx.x + 1, .before = starts.y, .count = counts.y};
      if (starts.z < rank)
        found = {.bin = 4 * threadIdx.x + 2, .before = starts.z, .count = counts.z};
      if (starts.w < rank)
        found = {.bin = 4 * threadIdx.x + 3, .before = starts.w, .count = counts.w};
      cut = found;
    }
    __syncthreads();
    return cut;
  }

  /// Replaces each thread's bounds by the block-wide minimum and maximum. Contains one barrier, and
  /// needs another before the next call.
  __device__ __forceinline__ void reduce_bounds(std::uint32_t& least, std::uint32_t& most) {
    const uint2 warp_bounds =
        make_uint2(__reduce_min_sync(kAllLanes, least), __reduce_max_sync(kAllLanes, most));
    if (lane_id() == 0) bounds[warp_id()] = warp_bounds;
    __syncthreads();
    const uint2 other = bounds[lane_id() % kWarps];
    least = __reduce_min_sync(kAllLanes, other.x);
    most = __reduce_max_sync(kAllLanes, other.y);
  }

 private:
  __device__ __forceinline__ uint4& own_bins() {
    return reinterpret_cast<uint4*>(bins)[threadIdx.x];
  }
};

static_assert(sizeof(BlockState<256>) <= 16 * 256 + SharedLayout::kScalarBytes);

// NOLINTEND(*-avoid-c-arrays)

}  // namespace kvferry::detail::topk
