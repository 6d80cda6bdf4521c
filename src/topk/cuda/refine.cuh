// The refine step: finds the exact k best of a block's items, and writes them to the result.
#pragma once

#include <cstddef>
#include <cstdint>

#include "topk/cuda/scales.cuh"

namespace kvferry::detail::topk {

// NOLINTBEGIN(*-avoid-c-arrays): std::array's members are not device functions.

/// The certain winners, followed by the few items of the bin that holds rank k.
struct Shortlist {
  float* scores;  ///< Set only for the items of that last bin.
  std::uint32_t* slots;
};

/// Appends the items of the bins before the cut, at the offsets that the scan left in the
/// histogram. If `few`, also appends the items of the cut's own bin. `Sparse` adds an early exit,
/// which pays when few items qualify.
template <bool Sparse, typename BlockState, typename Items, typename Scale>
__device__ __forceinline__ void append_to_shortlist(BlockState& block, const Items& items,
                                                    const Scale& scale, Cut cut, bool few,
                                                    Shortlist list) {
  const std::uint32_t end = 4 * (cut.bin + (few ? 1 : 0));
  // Items that do not qualify increment a dummy bin, which is cheaper than a branch.
  const std::uint32_t spare = 4 * (BlockState::kBins + lane_id());
  items.for_each([&](const Quad& quad, std::uint32_t slot) {
    std::uint32_t offsets[4];
    std::uint32_t places[4];
#pragma unroll
    for (std::uint32_t i = 0; i < 4; ++i) offsets[i] = 4 * scale.bin(items, quad.at[i], slot + i);
    if (Sparse && min(offsets[0], offsets[1]) >= end && min(offsets[2], offsets[3]) >= end) return;
#pragma unroll
    for (std::uint32_t i = 0; i < 4; ++i) {
      auto* bin =
          reinterpret_cast<std::byte*>(block.bins) + (offsets[i] < end ? offsets[i] : spare);
      places[i] = atomicAdd(reinterpret_cast<std::uint32_t*>(bin), 1U);
    }
#pragma unroll
    for (std::uint32_t i = 0; i < 4; ++i) {
      if (offsets[i] < end) list.slots[places[i]] = slot + i;
      if (few && offsets[i] == 4 * cut.bin) list.scores[places[i]] = quad.at[i];
    }
  });
}

/// Whether the cut's bin needs radix refinement before its items can be ranked pairwise.
template <typename BlockState>
__device__ __forceinline__ bool crowded(const FirstCut<BlockState>& first) {
  return first.cut.count > kMaxPairwise || first.in_last_bin();
}

/// Fills the places from `first` to `k` with any of the items that tie at `key`. The histogram must
/// be clear.
template <typename BlockState, typename Items>
__device__ __forceinline__ void append_any_ties(BlockState& block, const Items& items,
                                                std::uint32_t key, std::uint32_t first,
                                                std::uint32_t k, Shortlist list) {
  items.for_each([&](const Quad& quad, std::uint32_t slot) {
    std::uint32_t ties = 0;
#pragma unroll
    for (std::uint32_t i = 0; i < 4; ++i)
      ties |= key_of_score(quad.at[i]) == key && slot + i < items.count ? 1U << i : 0;
    std::uint32_t place = first + atomicAdd(&block.bins[0], __popc(ties));
    if (place >= k) return;
#pragma unroll
    for (std::uint32_t i = 0; i < 4; ++i) {
      if ((ties >> i & 1U) != 0 && place < k) list.slots[place++] = slot + i;
    }
  });
}

/// Fills the shortlist, and returns the final cut. `first` may be crowded only on the `SlowPath`.
template <bool SlowPath, typename BlockState, typename Items>
__device__ __forceinline__ Cut build_shortlist(BlockState& block, const Items& items,
                                               FirstCut<BlockState> first,
                                               std::uint32_t index_limit, std::uint32_t k,
                                               bool deterministic, Shortlist list) {
  Cut cut = first.cut;
  const bool many = SlowPath && crowded(first);
  append_to_shortlist<SlowPath>(block, items, first.scale, cut, !many, list);
  if (many) {
    const auto append = [&](const auto& scale, Cut finer) {
      append_to_shortlist<true>(block, items, scale, finer, finer.count <= kMaxPairwise, list);
      return finer.count <= kMaxPairwise;
    };
    const KeyBound bound = refine_by_key(block, items, first.scale, cut, k, append);
    if (bound.tied && deterministic) {
      refine_by_index(block, items, bound.key, index_limit, cut, k, append);
    } else if (bound.tied) {
      append_any_ties(block, items, bound.key, cut.before, k, list);
      cut = {.bin = 0, .before = k, .count = 0};
    }
  }
  __syncthreads();
  return cut;
}

/// How many of `count` rank keys beat `key`. All lanes of a warp must call it with the same key.
template <typename KeyAt>
__device__ __forceinline__ std::uint32_t count_better(std::uint64_t key, std::uint32_t count,
                                                      const KeyAt& key_at) {
  std::uint32_t better = 0;
#pragma unroll 1
  for (std::uint32_t other = lane_id(); other < count; other += kWarpSize)
    better += key_at(other) > key ? 1 : 0;
  return __reduce_add_sync(kAllLanes, better);
}

/// Copies `count` words between arrays that are aligned to 16 B. The last warps begin.
template <std::uint32_t Threads>
__device__ __forceinline__ void copy_words(const std::uint32_t* from, std::uint32_t count,
                                           std::uint32_t* to) {
#pragma unroll 1
  for (std::uint32_t quad = threadIdx.x ^ (Threads - kWarpSize); quad < count / 4; quad += Threads)
    reinterpret_cast<uint4*>(to)[quad] = reinterpret_cast<const uint4*>(from)[quad];
  const std::uint32_t last = count / 4 * 4 + (threadIdx.x ^ (Threads / 2));
  if (last < count) to[last] = from[last];
}

/// Writes the indices of the k winners, unordered.
template <typename BlockState, typename Items>
__device__ __forceinline__ void write_winners(const Items& items, Shortlist list, Cut cut,
                                              std::uint32_t k, std::uint32_t* winners) {
  const auto rank_key_at = [&](std::uint32_t i) {
    return rank_key(list.scores[cut.before + i], items.index(list.slots[cut.before + i]));
  };
  // A warp ranks one item of the last bin at a time.
#pragma unroll 1
  for (std::uint32_t i = warp_id(); i < cut.count; i += BlockState::kWarps) {
    const std::uint64_t key = rank_key_at(i);
    const std::uint32_t place = cut.before + count_better(key, cut.count, rank_key_at);
    if (lane_id() == 0 && place < k) winners[place] = index_of_rank_key(key);
  }
  // The last warps take the first items here, because the first warps were busy above.
  const auto addresses =
      reinterpret_cast<std::uintptr_t>(winners) | reinterpret_cast<std::uintptr_t>(list.slots);
  if (items.slots_are_indices() && addresses % sizeof(uint4) == 0) {
    copy_words<BlockState::kThreads>(list.slots, cut.before, winners);
    return;
  }
#pragma unroll 2
  for (std::uint32_t place = threadIdx.x ^ (BlockState::kThreads - kWarpSize); place < cut.before;
       place += BlockState::kThreads) {
    winners[place] = items.index(list.slots[place]);
  }
}

/// Sorts `k` distinct indices below `count`, and calls `emit(place, index)` with each one's rank.
template <typename BlockState, typename Emit>
__device__ __forceinline__ void emit_sorted(BlockState& block, const std::uint32_t* indices,
                                            std::uint32_t k, std::uint32_t count,
                                            std::uint32_t* scratch, const Emit& emit) {
  const std::uint32_t shift = shift_for<BlockState>(count - 1);
  // A counting sort by the top bits.
  block.clear();
  __syncthreads();
#pragma unroll 1
  for (std::uint32_t i = threadIdx.x; i < k; i += BlockState::kThreads) {
    atomicAdd(&block.bins[indices[i] >> shift], 1U);
  }
  block.scan(0, 0);
#pragma unroll 1
  for (std::uint32_t i = threadIdx.x; i < k; i += BlockState::kThreads) {
    scratch[atomicAdd(&block.bins[indices[i] >> shift], 1U)] = indices[i];
  }
  __syncthreads();
  // Each index now counts the smaller indices in its bin. `bins` holds each bin's end offset.
#pragma unroll 1
  for (std::uint32_t i = threadIdx.x; i < k; i += BlockState::kThreads) {
    const std::uint32_t index = scratch[i];
    const std::uint32_t bin = index >> shift;
    const std::uint32_t end = block.bins[bin];
    std::uint32_t place = bin == 0 ? 0 : block.bins[bin - 1];
    if (end - place == 1U << shift) {
      place += index - (bin << shift);  // Every index of the bin won, as in a sorted row.
    } else {
#pragma unroll 2
      for (std::uint32_t other = place; other < end; ++other)
        place += scratch[other] < index ? 1 : 0;
    }
    emit(place, index);
  }
}

// NOLINTEND(*-avoid-c-arrays)

}  // namespace kvferry::detail::topk
