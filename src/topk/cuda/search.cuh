// The search for a long row's candidates: guess a threshold, verify it, and retry if necessary.
#pragma once

#include <cstdint>

#include "topk/cuda/team.cuh"
#include "topk/cuda/verify.cuh"

namespace kvferry::detail::topk {

/// Every block of a team draws the same sample, so the blocks agree on the threshold without
/// communicating. A search returns the number of candidates in the leader block, which is at least
/// k, or 0 if no guess succeeded.
template <typename Format, std::uint32_t Threads, typename Team>
struct CandidateSearch {
  using Shared = BlockState<Threads>;

  Shared* block;
  std::uint32_t* indices;  ///< The candidates' indices, in shared memory.
  Row<Format> row;
  std::uint32_t k;
  std::uint32_t longest_for_small_sample;

  /// Makes one attempt. If the sample is crowded, gives up and leaves the sample's cut in `first`;
  /// otherwise leaves `first` empty.
  __device__ __forceinline__ std::uint32_t fast_path(FirstCut<Shared>& first) const {
    if (threadIdx.x < kAttempts) block->passed[threadIdx.x] = 0;
    const Sample<Format, Threads> sample = first_sample();
    const RegisterItems<Threads, Format> loaded = sample.load_items();
    VerifyPass<Format, Threads, Team> pass(sample.body);
    const std::uint32_t rank = sample.target_rank(k, false);
    first.scale = LinearScale<Shared>::fit(*block, loaded);
    pass.prefetch();
    first.cut = find_cut(*block, loaded, first.scale, 0, rank);
    const bool guessed = is_enough(first, rank);
    // The team's first barrier tells the other blocks that the leader's counters are zeroed.
    Team::arrive(Team::rank() == 0 && warp_id() == 0);
    if (!guessed) {
      Team::wait();
      return 0;
    }
    pass.run(row, threshold_at(first), candidates(0));
    first = {};
    Team::wait();
    return collect_candidates(0);
  }

  /// Continues after `fast_path` has failed. Reuses its sample, unless a pass over the row has
  /// shown that sample to be misleading.
  [[nodiscard]] __device__ __forceinline__ std::uint32_t slow_path(FirstCut<Shared> first) const {
    std::uint32_t count = 0;
#pragma unroll 1
    for (std::uint32_t attempt = 1; attempt < kAttempts && count == 0; ++attempt) {
      const Threshold threshold = guess_again(*this, first, attempt);
      verify_again(row, threshold, candidates(attempt));
      count = collect_candidates(attempt);
    }
    return count;
  }

 private:
  // These are not inlined, so that neither makes the other spill registers.

  static __device__ __noinline__ Threshold guess_again(CandidateSearch self, FirstCut<Shared> first,
                                                       std::uint32_t attempt) {
    __builtin_assume(__isShared(self.block) != 0);
    const bool missed = attempt > 1 || first.cut.count == 0;
    Sample<Format, Threads> sample = self.first_sample();
    if (missed) sample = {.body = sample.body, .doublings = 2, .seed = attempt};
    const std::uint32_t rank = sample.target_rank(self.k, missed);
    if (missed) first = FirstCut<Shared>::of(*self.block, sample.load_items(), rank);
    return threshold_from(*self.block, sample, first, rank);
  }

  static __device__ __noinline__ void verify_again(Row<Format> row, Threshold threshold,
                                                   Candidates<Threads> candidates) {
    __builtin_assume(__isShared(candidates.indices) != 0);
    __builtin_assume(__isShared(candidates.count) != 0);
    VerifyPass<Format, Threads, Team>(AlignedBody<Format>::of(row)).run(row, threshold, candidates);
  }

  [[nodiscard]] __device__ __forceinline__ Sample<Format, Threads> first_sample() const {
    const std::uint32_t longest = longest_for_small_sample;
    return {.body = AlignedBody<Format>::of(row),
            .doublings = (row.count > longest ? 1U : 0U) + (row.count / 2 > longest ? 1U : 0U),
            .seed = 0};
  }

  [[nodiscard]] __device__ __forceinline__ Candidates<Threads> candidates(
      std::uint32_t attempt) const {
    return {.indices = indices, .count = block->passed + attempt};
  }

  [[nodiscard]] __device__ __forceinline__ std::uint32_t collect_candidates(
      std::uint32_t attempt) const {
    if (Team::rank() != 0) {
      __syncthreads();
      candidates(attempt).template send_to_leader<Team>();
    }
    Team::sync();
    const std::uint32_t count = passed_in(attempt);
    return count >= k && count <= Candidates<Threads>::kMaxCandidates ? count : 0;
  }

  [[nodiscard]] __device__ __forceinline__ std::uint32_t passed_in(std::uint32_t attempt) const {
    std::uint32_t* count = block->passed + attempt;
    if (Team::rank() == 0) return *count;
    return __shfl_sync(kAllLanes, lane_id() == 0 ? *Team::address_in(kLeader, count) : 0, 0);
  }
};

}  // namespace kvferry::detail::topk
