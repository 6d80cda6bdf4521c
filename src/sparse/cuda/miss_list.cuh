// The misses of all requests as one list, ordered by zone of host memory and then by request.
#pragma once

#include "sparse/cuda/block.cuh"

namespace kvferry::detail::sparse {

// NOLINTBEGIN(*-avoid-c-arrays): std::array's members are not device functions.

constexpr std::uint32_t kGatherThreads = kWarpSize * kWarpSize;
constexpr std::uint32_t kGatherWarps = kGatherThreads / kWarpSize;

/// Lives in a block's shared memory. All of the block's threads must make each call.
class MissList {
 public:
  /// The most misses that `load` takes.
  static constexpr std::uint32_t kMaxLoaded = 4 * kGatherThreads;

  /// Reads how many misses each request has in each zone, and returns the length of the list.
  __device__ __forceinline__ std::uint32_t sum_ranges(const FetchCall& fetch) {
    constexpr std::uint32_t kRanges = kMaxMissRanges / kGatherThreads;
    const std::uint32_t first = threadIdx.x * kRanges;
    MissRange ranges[kRanges] = {};
    std::uint32_t own = 0;
    // Most warps have no range, and their instructions would slow a fetch with no miss.
    if (first < fetch.zones * fetch.requests) {
#pragma unroll
      for (std::uint32_t i = 0; i < kRanges; ++i) {
        if (first + i < fetch.zones * fetch.requests)
          ranges[i] = fetch.selection.miss_ranges[first + i];
      }
#pragma unroll
      for (const MissRange& range : ranges) own += range.count;
    }
    if (__syncthreads_or(static_cast<int>(own)) == 0) return 0;
    const Sums sums = scan(own);
    std::uint32_t stop = sums.before;
#pragma unroll
    for (std::uint32_t i = 0; i < kRanges; ++i) {
      stops_[first + i] = stop += ranges[i].count;
      ends_[first + i] = static_cast<std::uint16_t>(ranges[i].first + ranges[i].count);
    }
    return sums.all;
  }

  /// Returns the `count` misses from position `first` on. Unless they are few, they are sorted by
  /// their bins of the host cache. A thread may read them until its next call.
  __device__ __forceinline__ const Miss* load(const FetchCall& fetch, std::uint32_t first,
                                              std::uint32_t count) {
    __syncthreads();  // For `sum_ranges`, and for readers of the last call's misses.
    if (count > kMostUnsorted) {
      load_sorted(fetch, first, count);
    } else if (threadIdx.x < count) {
      loaded_[threadIdx.x] = at(fetch, first + threadIdx.x);
    }
    __syncthreads();
    return loaded_;
  }

 private:
  static_assert(kSortBins == kGatherThreads && kMaxMissRanges % kGatherThreads == 0);
  /// With a warp for each miss, all are read at once, in any order.
  static constexpr std::uint32_t kMostUnsorted = kGatherWarps;

  struct Sums {
    std::uint32_t before;  ///< Over the threads before this one.
    std::uint32_t all;
  };

  /// A counting sort.
  __device__ __forceinline__ void load_sorted(const FetchCall& fetch, std::uint32_t first,
                                              std::uint32_t count) {
    constexpr std::uint32_t kEach = kMaxLoaded / kGatherThreads;
    const auto for_each_own = [&](const auto& visit) {
#pragma unroll
      for (std::uint32_t i = 0; i < kEach; ++i) {
        const std::uint32_t number = i * kGatherThreads + threadIdx.x;
        if (number < count) visit(i, number);
      }
    };
    Miss misses[kEach] = {};
    std::uint32_t ranks[kEach] = {};
    const auto bin = [&](std::uint32_t i) -> std::uint32_t& {
      return bins_[fetch.bin_rows.quotient(misses[i].host_row)];
    };
    for_each_own(
        [&](std::uint32_t i, std::uint32_t number) { misses[i] = at(fetch, first + number); });
    bins_[threadIdx.x] = 0;
    __syncthreads();
    for_each_own([&](std::uint32_t i, std::uint32_t) { ranks[i] = atomicAdd(&bin(i), 1U); });
    __syncthreads();
    bins_[threadIdx.x] = scan(bins_[threadIdx.x]).before;
    __syncthreads();
    for_each_own([&](std::uint32_t i, std::uint32_t) { loaded_[bin(i) + ranks[i]] = misses[i]; });
  }

  /// A barrier must separate two calls.
  __device__ __forceinline__ Sums scan(std::uint32_t own) {
    const std::uint32_t in_warp = warp_scan(own);
    if (lane_id() == kWarpSize - 1) warp_sums_[warp_id()] = in_warp;
    __syncthreads();
    const std::uint32_t of_warp = warp_sums_[lane_id()];
    const std::uint32_t earlier = __reduce_add_sync(kAllLanes, lane_id() < warp_id() ? of_warp : 0);
    return {.before = earlier + in_warp - own, .all = __reduce_add_sync(kAllLanes, of_warp)};
  }

  [[nodiscard]] __device__ __forceinline__ Miss at(const FetchCall& fetch,
                                                   std::uint32_t position) const {
    std::uint32_t range = 0;
    for (std::uint32_t high = fetch.zones * fetch.requests - 1; range < high;) {
      const std::uint32_t middle = (range + high) / 2;
      if (stops_[middle] > position) {
        high = middle;
      } else {
        range = middle + 1;
      }
    }
    const std::size_t list = std::size_t{range % fetch.requests} * fetch.wanted();
    return fetch.selection.misses[list + ends_[range] - (stops_[range] - position)];
  }

  /// The inclusive prefix sum of the ranges' miss counts.
  alignas(16) std::uint32_t stops_[kMaxMissRanges];
  std::uint16_t ends_[kMaxMissRanges];  ///< Where each range ends in its request's miss list.
  std::uint32_t warp_sums_[kWarpSize];
  std::uint32_t bins_[kSortBins];  ///< A bin's count, and then its start in `loaded_`.
  Miss loaded_[kMaxLoaded];
};

// NOLINTEND(*-avoid-c-arrays)

}  // namespace kvferry::detail::sparse
