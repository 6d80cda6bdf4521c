// The gather kernel: copies the missing rows of all requests from the host. Each warp takes one row
// at a time, and rows are ordered by zone of host memory.
#pragma once

#include "sparse/cuda/block.cuh"

namespace kvferry::detail::sparse {

// NOLINTBEGIN(*-avoid-c-arrays): std::array's members are not device functions.

constexpr std::uint32_t kGatherThreads = 256;
constexpr std::uint32_t kGatherWarps = kGatherThreads / kWarpSize;
/// Beyond this many misses, several share each translated page of a typical layer.
constexpr std::uint32_t kDenseMisses = 16384;

struct GatherShared {
  CopyTarget target;
  std::uint32_t warp_misses[kGatherWarps];
  std::uint32_t stops[kMaxMissRanges];  ///< The inclusive prefix sum of the ranges' miss counts.
  std::uint16_t ends[kMaxMissRanges];   ///< Where each range ends in its request's miss list.
};

/// Copies one row with one warp.
template <typename Word>
__device__ __forceinline__ void fetch_row(const Piece& piece, AddressPair row) {
  constexpr std::uint32_t kLoads = 4;
  constexpr std::uint32_t kStep = kWarpSize * sizeof(Word);
  const std::uint32_t bytes = piece.row_bytes.value;
  // Align the loads to the bus's 128 B lines: a line that two loads share would be fetched twice.
  const std::uint32_t line_offset =
      piece.axes == 0 ? static_cast<std::uint32_t>(row.source % 128) : 0;
  for (std::uint32_t start = 0; start < line_offset + bytes; start += kLoads * kStep) {
    const std::uint32_t first = start + lane_id() * std::uint32_t{sizeof(Word)} - line_offset;
    Word words[kLoads];
    std::uint64_t targets[kLoads];
#pragma unroll
    for (std::uint32_t i = 0; i < kLoads; ++i) {
      // Offsets before the row wrap around, and are skipped too.
      if (first + i * kStep >= bytes) continue;
      const AddressPair delta = PlanView::within_row(piece, first + i * kStep);
      words[i] = __ldcg(reinterpret_cast<const Word*>(row.source + delta.source));
      targets[i] = row.destination + delta.destination;
    }
#pragma unroll
    for (std::uint32_t i = 0; i < kLoads; ++i) {
      if (first + i * kStep < bytes) __stcg(reinterpret_cast<Word*>(targets[i]), words[i]);
    }
  }
}

/// Fills `shared.stops` and `shared.ends`, and returns the total number of misses.
__device__ __forceinline__ std::uint32_t scan_miss_ranges(const FetchCall& fetch,
                                                          GatherShared& shared) {
  const std::uint32_t miss_ranges = fetch.zones * fetch.requests;
  // Every load is issued before the first is used.
  MissRange loaded[kMaxMissRanges / kGatherThreads] = {};
#pragma unroll
  for (std::uint32_t i = 0; i < kMaxMissRanges / kGatherThreads; ++i) {
    if (i * kGatherThreads + threadIdx.x < miss_ranges)
      loaded[i] = fetch.selection.miss_ranges[i * kGatherThreads + threadIdx.x];
  }
  bool any = false;
#pragma unroll
  for (std::uint32_t i = 0; i < kMaxMissRanges / kGatherThreads; ++i) {
    if (i * kGatherThreads >= miss_ranges) break;
    any |= loaded[i].count != 0;
    shared.stops[i * kGatherThreads + threadIdx.x] = loaded[i].count;
    shared.ends[i * kGatherThreads + threadIdx.x] =
        static_cast<std::uint16_t>(loaded[i].first + loaded[i].count);
  }
  if (__syncthreads_or(static_cast<int>(any)) == 0) return 0;
  const std::uint32_t per_thread = (miss_ranges + kGatherThreads - 1) / kGatherThreads;
  const std::uint32_t start = min(miss_ranges, threadIdx.x * per_thread);
  const std::uint32_t stop = min(miss_ranges, start + per_thread);
  std::uint32_t thread_misses = 0;
  for (std::uint32_t i = start; i < stop; ++i) thread_misses += shared.stops[i];
  std::uint32_t sum = warp_scan(thread_misses);
  if (lane_id() == kWarpSize - 1) shared.warp_misses[warp_id()] = sum;
  __syncthreads();
  std::uint32_t all = 0;
  sum -= thread_misses;
#pragma unroll
  for (std::uint32_t warp = 0; warp < kGatherWarps; ++warp) {
    if (warp < warp_id()) sum += shared.warp_misses[warp];
    all += shared.warp_misses[warp];
  }
  for (std::uint32_t i = start; i < stop; ++i) shared.stops[i] = sum += shared.stops[i];
  __syncthreads();
  return all;
}

/// The miss at position `number`, when misses are ordered by zone and then by request.
__device__ __forceinline__ Miss find_miss(const FetchCall& fetch, const GatherShared& shared,
                                          std::uint32_t number) {
  std::uint32_t range_index = 0;
  for (std::uint32_t high = fetch.zones * fetch.requests - 1; range_index < high;) {
    const std::uint32_t middle = (range_index + high) / 2;
    if (shared.stops[middle] > number) {
      high = middle;
    } else {
      range_index = middle + 1;
    }
  }
  const std::size_t list = std::size_t{range_index % fetch.requests} * fetch.wanted();
  return fetch.selection
      .misses[list + shared.ends[range_index] - (shared.stops[range_index] - number)];
}

/// A few misses are best all in flight at once. Many compete for address translation, and the more
/// so the further apart they lie.
__device__ __forceinline__ std::uint32_t busy_blocks(const FetchCall& fetch, std::uint32_t blocks,
                                                     std::uint32_t misses) {
  if (misses <= 2 * blocks * kGatherWarps) return blocks;
  const bool most_rows_miss = 2 * misses > fetch.requests * fetch.wanted();
  if (most_rows_miss) return max(1U, blocks / 2);
  return max(1U, misses > kDenseMisses ? blocks * 5 / 16 : blocks / 4);
}

/// The grid has `blocks` blocks for each target.
__device__ __forceinline__ void gather_misses(const FetchCall& fetch, std::uint32_t blocks,
                                              GatherShared& shared) {
  if (threadIdx.x < sizeof(CopyTarget) / 8) {
    reinterpret_cast<std::uint64_t*>(&shared.target)[threadIdx.x] =
        reinterpret_cast<const std::uint64_t*>(fetch.selection.targets +
                                               blockIdx.x / blocks)[threadIdx.x];
  }
  const std::uint32_t block = blockIdx.x % blocks;
  await_earlier_kernels();
  const std::uint32_t misses = scan_miss_ranges(fetch, shared);
  const std::uint32_t busy = busy_blocks(fetch, blocks, misses);
  const std::uint32_t warps = busy * kGatherWarps;
  std::uint32_t number = warp_id() * busy + block;
  if (block >= busy || number >= misses) return;
  Miss next = find_miss(fetch, shared, number);
  gpu::with_word(shared.target.piece.word_bytes, [&]<typename Word>(Word) {
    while (number < misses) {
      const AddressPair row = shared.target.locate(next);
      number += warps;
      if (number < misses) next = find_miss(fetch, shared, number);
      fetch_row<Word>(shared.target.piece, row);
    }
  });
}

// NOLINTEND(*-avoid-c-arrays)

}  // namespace kvferry::detail::sparse
