// The guess step: samples a long row to find a threshold that somewhat more than k scores pass.
#pragma once

#include <cstdint>

#include "topk/cuda/scales.cuh"
#include "topk/sample.hpp"

namespace kvferry::detail::topk {

/// The part of a long row that can be read as aligned vectors of four scores. Up to three scores
/// lie before it (`head`), and up to three after it.
template <typename Format>
struct AlignedBody {
  using Vector = Format::Vector;

  const Vector* vectors;
  std::uint32_t head;
  std::uint32_t quads;

  static __device__ __forceinline__ AlignedBody of(const Row<Format>& row) {
    const auto element = reinterpret_cast<std::uintptr_t>(row.data) / sizeof *row.data;
    const auto head = static_cast<std::uint32_t>(-element % 4);
    return {.vectors = reinterpret_cast<const Vector*>(row.data + head),
            .head = head,
            .quads = (row.count - head) / 4};
  }
};

/// The scores that pass are always the best n of the row, for some n. Ties with the threshold pass
/// only before a cut-off position, so a row of equal scores cannot overflow the candidates.
struct Threshold {
  float early;  ///< The lowest passing score before the cut-off.
  /// The lowest passing score from the cut-off on.
  float late;
  /// The cut-off position, in vectors.
  std::uint32_t early_quads;
  bool nan_passes;  ///< Whether NaN passes before the cut-off.
};

/// A sample of one, two or four vectors for each thread. It implements the items interface of
/// scores.cuh by reading global memory on every visit.
template <typename Format, std::uint32_t Threads>
struct Sample {
  AlignedBody<Format> body;
  std::uint32_t doublings;
  std::uint32_t seed;
  std::uint32_t count = (4 * Threads) << doublings;

  [[nodiscard]] __device__ __forceinline__ std::uint32_t quad_of(std::uint32_t slot) const {
    return sample_position(slot / 4, BlockState<Threads>::kBinBits - 2 + doublings, body.quads,
                           seed);
  }

  [[nodiscard]] __device__ __forceinline__ Format::Vector read(std::uint32_t slot) const {
    return __ldg(body.vectors + quad_of(slot));
  }

  /// Issues the loads of the sample into registers, without waiting for them.
  [[nodiscard]] __device__ __forceinline__ RegisterItems<Threads, Format> load_items() const {
    RegisterItems<Threads, Format> loaded{};
    loaded.count = count;
    loaded.vectors[0] = read(4 * threadIdx.x);
    if (doublings == 0) return loaded;
    loaded.vectors[1] = read(4 * (Threads + threadIdx.x));
    if (doublings == 1) return loaded;
    loaded.vectors[2] = read(4 * (2 * Threads + threadIdx.x));
    loaded.vectors[3] = read(4 * (3 * Threads + threadIdx.x));
    return loaded;
  }

  template <typename Visit>
  __device__ __forceinline__ void for_each(const Visit& visit) const {
#pragma unroll 1
    for (std::uint32_t slot = 4 * threadIdx.x; slot < count; slot += 4 * Threads) {
      visit(Format::to_float(read(slot)), slot);
    }
  }

  static __device__ __forceinline__ std::uint32_t index(std::uint32_t slot) { return slot; }

  /// The sample rank at which to set the threshold. At first it is just high enough for k scores to
  /// pass. After a miss, it lies midway between too few candidates and too many.
  [[nodiscard]] __device__ __forceinline__ std::uint32_t target_rank(std::uint32_t k,
                                                                     bool missed) const {
    const float share = __fdividef(static_cast<float>(count), static_cast<float>(4 * body.quads));
    const float expected = static_cast<float>(k) * share;
    const float capacity = RegisterItems<Threads>::kCapacity * share;
    const float rank = missed ? fast_sqrt(safe_rank(expected) * capacity) : safe_rank(expected);
    return min(max(1U, static_cast<std::uint32_t>(fminf(rank, (expected + capacity) / 2))), count);
  }
};

/// Whether the cut's whole bin can pass without letting many more than `rank` of the sample pass.
__device__ __forceinline__ bool is_close(Cut cut, std::uint32_t rank) {
  return cut.before + cut.count <= rank + 8 + rank / 4;
}

/// Whether the first cut is precise enough to give a threshold without radix refinement.
template <typename BlockState>
__device__ __forceinline__ bool is_enough(const FirstCut<BlockState>& first, std::uint32_t rank) {
  return is_close(first.cut, rank) && !first.in_last_bin();
}

/// The threshold for a first cut of the sample that `is_enough`.
template <typename BlockState>
__device__ __forceinline__ Threshold threshold_at(const FirstCut<BlockState>& first) {
  const float least = first.scale.floor_of(first.cut.bin);
  return {.early = least, .late = least, .early_quads = 0, .nan_passes = false};
}

/// The threshold for any first cut of the sample, refining the cut if necessary.
template <typename Format, std::uint32_t Threads>
__device__ __forceinline__ Threshold threshold_from(BlockState<Threads>& block,
                                                    const Sample<Format, Threads>& sample,
                                                    FirstCut<BlockState<Threads>> first,
                                                    std::uint32_t rank) {
  if (is_enough(first, rank)) return threshold_at(first);
  const auto accept = [&](const auto& /*scale*/, Cut cut) { return is_close(cut, rank); };
  const KeyBound bound = refine_by_key(block, sample, first.scale, first.cut, rank, accept);
  const std::uint32_t last =
      bound.tied ? refine_by_index(block, sample, bound.key, sample.count, first.cut, rank, accept)
                 : sample.count;
  return {.early = score_of_key(bound.key),
          .late = score_of_key(bound.key + 1),
          .early_quads = last < sample.count ? sample.quad_of(last) + 1 : sample.body.quads,
          .nan_passes = bound.key == 0};
}

}  // namespace kvferry::detail::topk
