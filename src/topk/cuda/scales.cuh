// Scales put items into histogram bins. Any scale that keeps their order gives the exact result; a
// good one leaves few items in the bin that matters.
#pragma once

#include <cfloat>
#include <cstdint>

#include "topk/cuda/block.cuh"
#include "topk/cuda/scores.cuh"

namespace kvferry::detail::topk {

__device__ __forceinline__ std::uint32_t key_of_score(float score) {
  return key_of(__float_as_uint(score));
}

/// The least score whose key is `key` or more, NaN aside; past infinity, NaN.
__device__ __forceinline__ float score_of_key(std::uint32_t key) {
  return __uint_as_float(key >= kSignBit ? key - kSignBit
                                         : kSignBit | min(kSignBit - key, kFloatInfinity));
}

/// Orders all items of a row, with no ties: by score, and then the smallest index first.
__device__ __forceinline__ std::uint64_t merit_of(float score, std::uint32_t index) {
  return std::uint64_t{key_of_score(score)} << 32U | ~index;
}

/// Equal steps of score. NaN, and so the slots past the last item, fall in the last bin.
template <typename Block>
struct LinearScale {
  /// Four steps make a bin, so that a step is nearly the bin's address.
  static constexpr float kLastStep = 4 * Block::kBins - 1;
  /// Of the bins, at each end, for scores beyond those that the scale was fitted to.
  static constexpr float kMargin = 0.1F;

  float least;
  float slope;  ///< Positive and finite, which is all that order needs.
  float offset;

  /// Fits a quarter of the items, and clears the histogram.
  template <typename Items>
  static __device__ __forceinline__ LinearScale fit(Block& block, const Items& items) {
    block.clear();
    float low = FLT_MAX;
    float high = -FLT_MAX;
    items.each([&](const Quad& quad, std::uint32_t /*slot*/) {
      if (fabsf(quad.at[0]) <= FLT_MAX) {
        low = fminf(low, quad.at[0]);
        high = fmaxf(high, quad.at[0]);
      }
    });
    std::uint32_t low_bits = in_order(__float_as_uint(low));
    std::uint32_t high_bits = in_order(__float_as_uint(high));
    block.widen(low_bits, high_bits);
    low = from_order(low_bits);
    const float steep = __fdividef(1 - 2 * kMargin, from_order(high_bits) - low);
    const float slope = fminf(fmaxf(steep, FLT_MIN), 0x1p125F);
    return {.least = low, .slope = slope, .offset = fmaf(-low, slope, kMargin)};
  }

  template <typename Items>
  __device__ __forceinline__ std::uint32_t bin(const Items& /*items*/, float score,
                                               std::uint32_t /*slot*/) const {
    // Adding 2^23 leaves the rounded step in the lowest bits.
    const float height = __saturatef(fmaf(score, slope, offset));
    return __float_as_uint(fmaf(height, -kLastStep, 0x1p23F + kLastStep)) / 4 % Block::kBins;
  }

  /// About the least score of a bin.
  [[nodiscard]] __device__ __forceinline__ float floor_of(std::uint32_t bin) const {
    const float height = 1 - (static_cast<float>(4 * bin) + 3.5F) * (1 / kLastStep);
    return least + __fdividef(height - fmaf(least, slope, offset), slope);
  }

 private:
  static __device__ __forceinline__ std::uint32_t in_order(std::uint32_t bits) {
    return bits >= kSignBit ? ~bits : bits | kSignBit;
  }
  static __device__ __forceinline__ float from_order(std::uint32_t bits) {
    return __uint_as_float(bits >= kSignBit ? bits & ~kSignBit : ~bits);
  }
};

/// A radix digit of the merits within a range. Items outside it get a bin past the last.
template <typename Block>
struct RadixScale {
  std::uint64_t most;
  std::uint64_t range;
  std::uint32_t shift;

  /// Fits the items in one bin of a coarser scale, and clears the histogram.
  template <typename Items, typename Scale>
  static __device__ __forceinline__ RadixScale fit(Block& block, const Items& items,
                                                   const Scale& coarser, std::uint32_t bin) {
    std::uint64_t least = ~std::uint64_t{0};
    std::uint64_t most = 0;
    items.each([&](const Quad& quad, std::uint32_t slot) {
#pragma unroll
      for (std::uint32_t i = 0; i < 4; ++i) {
        if (slot + i < items.count && coarser.bin(items, quad.at[i], slot + i) == bin) {
          const std::uint64_t merit = merit_of(quad.at[i], items.index(slot + i));
          least = merit < least ? merit : least;
          most = merit > most ? merit : most;
        }
      }
    });
    block.widen(least, most);
    block.clear();
    __syncthreads();
    const auto bits =
        static_cast<std::uint32_t>(64 - __clzll(static_cast<long long>(most - least)));
    return {
        .most = most, .range = most - least, .shift = max(bits, Block::kBinBits) - Block::kBinBits};
  }

  template <typename Items>
  __device__ __forceinline__ std::uint32_t bin(const Items& items, float score,
                                               std::uint32_t slot) const {
    if (slot >= items.count) return Block::kBins;
    const std::uint64_t depth = most - merit_of(score, items.index(slot));
    return depth <= range ? static_cast<std::uint32_t>(depth >> shift) : Block::kBins;
  }

  /// The least merit of a bin.
  [[nodiscard]] __device__ __forceinline__ std::uint64_t floor_of(std::uint32_t bin) const {
    const std::uint64_t depth = (std::uint64_t{bin + 1} << shift) - 1;
    return most - (depth < range ? depth : range);
  }
};

/// Counts the items into a clear histogram, and finds the bin of the `rank`th; `base` are ahead.
template <typename Block, typename Items, typename Scale>
__device__ __forceinline__ Cut find_cut(Block& block, const Items& items, const Scale& scale,
                                        std::uint32_t base, std::uint32_t rank) {
  items.each([&](const Quad& quad, std::uint32_t slot) {
#pragma unroll
    for (std::uint32_t i = 0; i < 4; ++i) {
      const std::uint32_t bin = scale.bin(items, quad.at[i], slot + i);
      if (bin < Block::kBins) atomicAdd(&block.bins[bin], 1U);
    }
  });
  return block.scan(base, rank);
}

}  // namespace kvferry::detail::topk
