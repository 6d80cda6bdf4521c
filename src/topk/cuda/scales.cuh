// A scale maps items to histogram bins. Any order-preserving scale gives the exact result; a good
// scale leaves few items in the bin that holds the wanted rank.
#pragma once

#include <cfloat>
#include <cstdint>

#include "topk/cuda/block.cuh"
#include "topk/cuda/scores.cuh"

namespace kvferry::detail::topk {

/// Maps a score to an integer with the same order. Adding zero turns -0 into +0, and every NaN into
/// CUDA's canonical 0x7FFFFFFF, whose key wraps around to 0, below all else.
__device__ __forceinline__ std::uint32_t key_of_score(float score) {
  const std::uint32_t bits = __float_as_uint(__fadd_rn(score, 0));
  const auto sign = static_cast<std::uint32_t>(static_cast<std::int32_t>(bits) >> 31);
  return (bits ^ (sign | kSignBit)) + 1;
}

/// The lowest non-NaN score whose key is at least `key`; NaN if `key` is above that of infinity.
__device__ __forceinline__ float score_of_key(std::uint32_t key) {
  const std::uint32_t order = max(key, ~(kSignBit | kFloatInfinity) + 1) - 1;
  return __uint_as_float(order >= kSignBit ? order - kSignBit : ~order);
}

/// A total order on a row's items: the higher score wins, and then the smaller index.
__device__ __forceinline__ std::uint64_t rank_key(float score, std::uint32_t index) {
  return std::uint64_t{key_of_score(score)} << 32U | ~index;
}

__device__ __forceinline__ std::uint32_t index_of_rank_key(std::uint64_t key) {
  return ~static_cast<std::uint32_t>(key);
}

/// Adding it to a float rounds that to a whole number, and leaves the number in the lowest bits.
constexpr float kWholeNumbers = 0x1p23F;

/// Bins of equal width in score. NaN, and therefore every padding slot, falls into the last bin.
template <typename BlockState>
struct LinearScale {
  /// A bin is four steps wide, so that a step number is nearly the bin's byte offset.
  static constexpr float kLastStep = 4 * BlockState::kBins - 1;
  /// The fraction of the bins reserved at each end for scores outside the fitted range.
  static constexpr float kMargin = 0.1F;

  float least;
  float slope;  ///< Any positive, finite slope preserves the order.
  float offset;

  /// Fits the scale to every fourth item, and clears the histogram.
  template <typename Items>
  static __device__ __forceinline__ LinearScale fit(BlockState& block, const Items& items) {
    block.clear();
    float low = FLT_MAX;
    float high = -FLT_MAX;
    items.for_each([&](const Quad& quad, std::uint32_t /*slot*/) {
      if (fabsf(quad.at[0]) <= FLT_MAX) {
        low = fminf(low, quad.at[0]);
        high = fmaxf(high, quad.at[0]);
      }
    });
    std::uint32_t low_key = key_of_score(low);
    std::uint32_t high_key = key_of_score(high);
    block.reduce_bounds(low_key, high_key);
    low = score_of_key(low_key);
    return over(low, score_of_key(high_key) - low);
  }

  /// The scale for scores from `low` to `low + range`. It keeps the order for any `range`.
  static __device__ __forceinline__ LinearScale over(float low, float range) {
    const float steep = __fdividef(1 - 2 * kMargin, range);
    const float slope = fminf(fmaxf(steep, FLT_MIN), 0x1p125F);
    return {.least = low, .slope = slope, .offset = fmaf(-low, slope, kMargin)};
  }

  template <typename Items>
  [[nodiscard]] __device__ __forceinline__ std::uint32_t bin(const Items& /*items*/, float score,
                                                             std::uint32_t /*slot*/) const {
    return __float_as_uint(step(score)) / 4 % BlockState::kBins;
  }

  /// The score's step, plus `kWholeNumbers`.
  [[nodiscard]] __device__ __forceinline__ float step(float score) const {
    return fmaf(__saturatef(fmaf(score, slope, offset)), -kLastStep, kWholeNumbers + kLastStep);
  }

  /// Approximately the lowest score in `bin`.
  [[nodiscard]] __device__ __forceinline__ float floor_of(std::uint32_t bin) const {
    const float height = 1 - (static_cast<float>(4 * bin) + 3.5F) * (1 / kLastStep);
    return least + __fdividef(height - fmaf(least, slope, offset), slope);
  }
};

/// How far numbers up to `range` must be shifted to fit the bins.
template <typename BlockState>
__device__ __forceinline__ std::uint32_t shift_for(std::uint32_t range) {
  const auto bits = static_cast<std::uint32_t>(32 - __clz(static_cast<int>(range)));
  return max(bits, BlockState::kBinBits) - BlockState::kBinBits;
}

/// Bins by one radix digit of the keys within a range. Other items map to a bin past the last.
template <typename BlockState>
struct KeyScale {
  std::uint32_t most;
  std::uint32_t range;
  std::uint32_t shift;

  /// Fits the scale to the items in one bin of a coarser scale, and clears the histogram.
  template <typename Items, typename Scale>
  static __device__ __forceinline__ KeyScale fit(BlockState& block, const Items& items,
                                                 const Scale& coarser, std::uint32_t bin) {
    std::uint32_t least = ~0U;
    std::uint32_t most = 0;
    items.for_each([&](const Quad& quad, std::uint32_t slot) {
#pragma unroll
      for (std::uint32_t i = 0; i < 4; ++i) {
        const bool member =
            slot + i < items.count && coarser.bin(items, quad.at[i], slot + i) == bin;
        const std::uint32_t key = key_of_score(quad.at[i]);
        least = min(least, member ? key : ~0U);
        most = max(most, member ? key : 0);
      }
    });
    block.reduce_bounds(least, most);
    block.clear();
    __syncthreads();
    return {.most = most, .range = most - least, .shift = shift_for<BlockState>(most - least)};
  }

  template <typename Items>
  [[nodiscard]] __device__ __forceinline__ std::uint32_t bin(const Items& items, float score,
                                                             std::uint32_t slot) const {
    const std::uint32_t depth = most - key_of_score(score);
    return depth <= range && slot < items.count ? depth >> shift : BlockState::kBins;
  }

  /// The lowest key in `bin`.
  [[nodiscard]] __device__ __forceinline__ std::uint32_t floor_of(std::uint32_t bin) const {
    return most - min(range, ((bin + 1) << shift) - 1);
  }
};

/// Bins items with equal keys by one radix digit of their indices, within a range. Other items map
/// to a bin past the last.
template <typename BlockState>
struct TieScale {
  std::uint32_t key;
  std::uint32_t first;
  std::uint32_t range;
  std::uint32_t shift = shift_for<BlockState>(range);

  template <typename Items>
  [[nodiscard]] __device__ __forceinline__ std::uint32_t bin(const Items& items, float score,
                                                             std::uint32_t slot) const {
    const bool ties = key_of_score(score) == key && slot < items.count;
    const std::uint32_t depth = items.index(slot) - first;
    return ties && depth <= range ? depth >> shift : BlockState::kBins;
  }

  [[nodiscard]] __device__ __forceinline__ TieScale within(std::uint32_t bin) const {
    return {.key = key, .first = first + (bin << shift), .range = (1U << shift) - 1};
  }
};

template <typename BlockState, typename Items, typename Scale>
__device__ __forceinline__ void count_items(BlockState& block, const Items& items,
                                            const Scale& scale) {
  items.for_each([&](const Quad& quad, std::uint32_t slot) {
#pragma unroll
    for (std::uint32_t i = 0; i < 4; ++i) {
      const std::uint32_t bin = scale.bin(items, quad.at[i], slot + i);
      if (bin < BlockState::kBins) atomicAdd(&block.bins[bin], 1U);
    }
  });
}

/// Counts the items into a cleared histogram, and finds the bin that holds `rank`. `base` is the
/// number of better items that earlier rounds have accounted for.
template <typename BlockState, typename Items, typename Scale>
__device__ __forceinline__ Cut find_cut(BlockState& block, const Items& items, const Scale& scale,
                                        std::uint32_t base, std::uint32_t rank) {
  count_items(block, items, scale);
  return block.scan(base, rank);
}

/// The bin of a rank on a linear scale. Computing it leaves the bins' offsets in the histogram.
template <typename BlockState>
struct FirstCut {
  LinearScale<BlockState> scale;
  Cut cut;

  template <typename Items>
  static __device__ __forceinline__ FirstCut of(BlockState& block, const Items& items,
                                                std::uint32_t rank) {
    const auto linear = LinearScale<BlockState>::fit(block, items);
    return {.scale = linear, .cut = find_cut(block, items, linear, 0, rank)};
  }

  /// The last bin has no lower edge, and its count includes the padding slots.
  [[nodiscard]] __device__ __forceinline__ bool in_last_bin() const {
    return cut.bin == BlockState::kBins - 1;
  }
};

// Radix selection, for when ties, outliers or NaN crowd too many items into the bin of a linear
// cut. Each round takes at least 10 bits off the range, until `accept(scale, cut)` returns true.

/// What is known of the cut's items after refining by key.
struct KeyBound {
  std::uint32_t key;  ///< The lowest that they could have.
  /// Whether no cut was accepted, since all of them have that key. The histogram is then clear.
  bool tied;
};

template <typename BlockState, typename Items, typename Accept>
__device__ __forceinline__ KeyBound refine_by_key(BlockState& block, const Items& items,
                                                  const LinearScale<BlockState>& linear, Cut& cut,
                                                  std::uint32_t rank, const Accept& accept) {
  auto keys = KeyScale<BlockState>::fit(block, items, linear, cut.bin);
  while (keys.range != 0) {
    cut = find_cut(block, items, keys, cut.before, rank);
    if (accept(keys, cut)) return {.key = keys.floor_of(cut.bin), .tied = false};
    keys = KeyScale<BlockState>::fit(block, items, keys, cut.bin);
  }
  return {.key = keys.most, .tied = true};
}

/// Continues among the items that tie at `key`, whose indices are below `index_limit`. Returns the
/// highest index that the accepted bin could hold.
template <typename BlockState, typename Items, typename Accept>
__device__ __forceinline__ std::uint32_t refine_by_index(BlockState& block, const Items& items,
                                                         std::uint32_t key,
                                                         std::uint32_t index_limit, Cut& cut,
                                                         std::uint32_t rank, const Accept& accept) {
  TieScale<BlockState> ties{.key = key, .first = 0, .range = index_limit - 1};
  while (true) {
    cut = find_cut(block, items, ties, cut.before, rank);
    const bool accepted = accept(ties, cut);
    ties = ties.within(cut.bin);
    if (accepted) return ties.first + ties.range;
    __syncthreads();
    block.clear();
    __syncthreads();
  }
}

}  // namespace kvferry::detail::topk
