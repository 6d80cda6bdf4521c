// The verify step: one pass over a long row that keeps and counts the scores that pass a threshold.
#pragma once

#include <cstdint>

#include "topk/cuda/guess.cuh"
#include "topk/cuda/team.cuh"

namespace kvferry::detail::topk {

// NOLINTBEGIN(*-avoid-c-arrays): std::array's members are not device functions.

/// The scores that passed, unordered, in shared memory.
template <std::uint32_t Threads>
struct Candidates {
  static constexpr std::uint32_t kMaxCandidates = RegisterItems<Threads>::kCapacity;

  std::uint32_t* indices;  ///< `kMaxCandidates` indices, followed by as many scores.
  std::uint32_t* count;    ///< Keeps counting after the list is full.

  /// Appends this block's candidates to the leader's. Call after a barrier. Each block collects
  /// locally first, because whole cache lines move between SMs far faster than single words.
  template <typename Team>
  __device__ __forceinline__ void send_to_leader() const {
    const std::uint32_t total = *count;
    const std::uint32_t share = (total + Threads - 1) / Threads * kWarpSize;
    const std::uint32_t first = warp_id() * share;
    if (first >= total) return;
    const std::uint32_t warp_count = min(share, total - first);
    const std::uint32_t taken =
        lane_id() == 0 ? atomicAdd(Team::address_in(kLeader, count), warp_count) : 0;
    const std::uint32_t place = __shfl_sync(kAllLanes, taken, 0);
    if (total > kMaxCandidates || place + warp_count > kMaxCandidates) return;
    std::uint32_t* to = Team::address_in(kLeader, indices) + place;
#pragma unroll 1
    for (std::uint32_t i = lane_id(); i < warp_count; i += kWarpSize) {
      const std::uint32_t score = indices[kMaxCandidates + first + i];
      to[i] = indices[first + i];
      to[kMaxCandidates + i] = score;
    }
  }
};

/// One pass over a row. The team's warps take tiles round-robin, with no barrier between them.
template <typename Format, std::uint32_t Threads, typename Team>
class VerifyPass {
 public:
  using Vector = Format::Vector;

  /// Issues the loads of the first tile, which do not depend on the threshold.
  explicit __device__ __forceinline__ VerifyPass(const AlignedBody<Format>& body)
      : body_(body), start_((warp_id() * Team::size() + Team::rank()) * kTileQuads) {
    load(first_, start_);
  }

  /// Prefetches the second tile into the L2 cache.
  __device__ __forceinline__ void prefetch() const {
    constexpr std::uint32_t kLaneQuads = kTileQuads / kWarpSize;
    const std::uint32_t quad = start_ + step() + lane_id() * kLaneQuads;
    if (quad < body_.quads) prefetch_to_l2(body_.vectors + quad);
  }

  __device__ __forceinline__ void run(const Row<Format>& row, const Threshold& threshold,
                                      const Candidates<Threads>& candidates) {
    Tile second{};
    for (std::uint32_t start = start_; start < body_.quads; start += 2 * step()) {
      if (start + step() < body_.quads) load(second, start + step());
      keep(first_, start, threshold, candidates);
      if (start + step() >= body_.quads) break;
      if (start + 2 * step() < body_.quads) load(first_, start + 2 * step());
      keep(second, start + step(), threshold, candidates);
    }
    if (Team::rank() == 0 && threadIdx.x < 6) keep_edge(row, threshold, candidates);
  }

 private:
  static constexpr std::uint32_t kLoads = kScoresPerThread / 4;
  static constexpr std::uint32_t kTileQuads = kLoads * kWarpSize;
  static constexpr std::uint32_t kMaxCandidates = Candidates<Threads>::kMaxCandidates;

  struct Tile {
    Vector vectors[kLoads];
  };

  static __device__ __forceinline__ std::uint32_t step() {
    return Team::size() * BlockState<Threads>::kWarps * kTileQuads;
  }

  __device__ __forceinline__ void load(Tile& tile, std::uint32_t start) const {
    const Vector* lane_first = body_.vectors + start + lane_id();
    if (start + kTileQuads <= body_.quads) {
#pragma unroll
      for (std::uint32_t i = 0; i < kLoads; ++i)
        tile.vectors[i] = __ldcs(lane_first + i * kWarpSize);
      return;
    }
#pragma unroll
    for (std::uint32_t i = 0; i < kLoads; ++i) {
      const bool inside = start + lane_id() + i * kWarpSize < body_.quads;
      tile.vectors[i] = inside ? __ldcs(lane_first + i * kWarpSize) : Format::nan_padding();
    }
  }

  /// Calls `visit(test, least, score, offset)` for this lane's scores of the tile that starts at
  /// vector `start`. A score passes if `test >= least`.
  template <typename Visit>
  static __device__ __forceinline__ void for_each(const Tile& tile, std::uint32_t start,
                                                  const Threshold& threshold, const Visit& visit) {
#pragma unroll
    for (std::uint32_t i = 0; i < kLoads; ++i) {
      const bool early = start + lane_id() + i * kWarpSize < threshold.early_quads;
      const float least = early ? threshold.early : threshold.late;
      const bool all = early && threshold.nan_passes;
      const Quad quad = Format::to_float(tile.vectors[i]);
#pragma unroll
      for (std::uint32_t j = 0; j < 4; ++j) {
        visit(all ? least : quad.at[j], least, quad.at[j], 4 * kWarpSize * i + j);
      }
    }
  }

  /// The warp counts the passing scores, reserves room for all with one atomic, and stores them.
  __device__ __forceinline__ void keep(const Tile& tile, std::uint32_t start,
                                       const Threshold& threshold,
                                       const Candidates<Threads>& candidates) const {
    std::uint32_t lane_count = 0;
    for_each(tile, start, threshold, [&](float test, float least, float, std::uint32_t) {
      count_if_at_least(lane_count, test, least);
    });
    const std::uint32_t total = __reduce_add_sync(kAllLanes, lane_count);
    if (total == 0) return;
    const std::uint32_t taken = add_on_first_lane(candidates.count, total);
    const std::uint32_t before = warp_scan(lane_count) - lane_count;
    const std::uint32_t place = __shfl_sync(kAllLanes, taken, 0);
    if (place + total > kMaxCandidates) return;
    Appender<4 * kMaxCandidates> next(candidates.indices + place + before);
    const std::uint32_t first = body_.head + 4 * (start + lane_id());
    for_each(tile, start, threshold,
             [&](float test, float least, float score, std::uint32_t offset) {
               next.append_if_at_least(test, least, first + offset, score);
             });
  }

  /// Tests the up to six scores that lie outside the aligned body, one on each thread.
  __device__ __forceinline__ void keep_edge(const Row<Format>& row, const Threshold& threshold,
                                            const Candidates<Threads>& candidates) const {
    const bool early = threadIdx.x < body_.head;
    const std::uint32_t index = threadIdx.x + (early ? 0 : 4 * body_.quads);
    const float score = Format::to_float(row.element(index));
    if (early ? threshold.nan_passes || score >= threshold.early : score >= threshold.late) {
      const std::uint32_t place = atomicAdd(candidates.count, 1U);
      if (place >= kMaxCandidates) return;
      candidates.indices[place] = index;
      candidates.indices[kMaxCandidates + place] = __float_as_uint(score);
    }
  }

  AlignedBody<Format> body_;
  std::uint32_t start_;
  Tile first_;
};

// NOLINTEND(*-avoid-c-arrays)

}  // namespace kvferry::detail::topk
