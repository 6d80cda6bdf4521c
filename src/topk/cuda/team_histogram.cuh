// The sum of the histograms of a team's blocks, which each hold one slice of a row.
#pragma once

#include <cstdint>
#include <type_traits>

#include "runtime/cuda/ptx.cuh"
#include "topk/cuda/mailbox.cuh"
#include "topk/cuda/team.cuh"

namespace kvferry::detail::topk {

// NOLINTBEGIN(*-avoid-c-arrays): std::array's members are not device functions.

/// For a constant `block`. A cluster's size is even, so two blocks share their comparison.
template <typename Team>
__device__ __forceinline__ bool has_block(std::uint32_t block) {
  return (block & ~1U) < Team::size();
}

/// Gives each block of a team the `Words` words of every block, which are 32 or 64.
template <typename Team, std::uint32_t Words>
struct AllGather {
  alignas(16) std::uint32_t words[Team::kMaxSize][Words];
  Mailbox mailbox;

  using Message = std::uint32_t[Words];

  /// One warp calls it. Returns each block's words. No block may begin a round until all have read
  /// the last.
  __device__ __forceinline__ const Message* run(const std::uint32_t* own, std::uint32_t round) {
    if constexpr (Team::kMaxSize == 1) {
      return reinterpret_cast<const Message*>(own);
    } else {
      // Each half of the warp sends to one block at a time, so no lane needs a branch of its own.
      constexpr std::uint32_t kHalf = kWarpSize / 2;
      using Part = std::conditional_t<Words == 4 * kHalf, uint4, std::uint64_t>;
      static_assert(sizeof words[0] == kHalf * sizeof(Part));
      const Part part = reinterpret_cast<const Part*>(own)[lane_id() % kHalf];
      Part* to = reinterpret_cast<Part*>(words[Team::rank()]) + lane_id() % kHalf;
#pragma unroll
      for (std::uint32_t first = 0; first < Team::kMaxSize; first += 2) {
        if (!has_block<Team>(first)) break;
        mailbox.send(first + lane_id() / kHalf, to, part);
      }
      if (lane_id() == 0) mailbox.expect(Team::size() * sizeof words[0]);
      mailbox.wait(round);
      return words;
    }
  }
};

/// The bin that holds a wanted rank.
struct alignas(16) TeamCut {
  std::uint32_t bin;
  std::uint32_t better;   ///< The scores in better bins, with those of earlier rounds.
  std::uint32_t count;    ///< The scores in the bin.
  std::uint32_t earlier;  ///< Those of them that are in the slices before this block's.
};

/// It lives in shared memory. All threads must call each method together.
template <std::uint32_t Threads, typename Team>
struct TeamHistogram {
  static constexpr std::uint32_t kBinBits = 11;
  static constexpr std::uint32_t kBins = 1U << kBinBits;
  static constexpr std::uint32_t kGroupBins = kBins / kWarpSize;

  alignas(16) std::uint32_t bins[kBins];  ///< This block's counts, best bin first.
  alignas(16) std::uint32_t group_sums[kWarpSize];
  AllGather<Team, kWarpSize> all_group_sums;
  AllGather<Team, kGroupBins> all_bins_of_group;
  TeamCut cut;

  /// A barrier must separate this call from any use of the bins.
  __device__ __forceinline__ void clear() {
#pragma unroll
    for (std::uint32_t first = 0; first < kBins / 2; first += Threads)
      reinterpret_cast<uint2*>(bins)[first + threadIdx.x] = make_uint2(0, 0);
  }

  /// The bin of the 1-based `rank`, if `better` scores come before all bins. Starts and ends
  /// with a barrier. Whole histograms would take too long to exchange, so it first finds the group.
  __device__ __forceinline__ TeamCut find_cut(std::uint32_t better, std::uint32_t rank,
                                              std::uint32_t round) {
    __syncthreads();
#pragma unroll
    for (std::uint32_t first = 0; first < kBins / 2; first += Threads) {
      const uint2 pair = reinterpret_cast<const uint2*>(bins)[first + threadIdx.x];
      const std::uint32_t sum = __reduce_add_sync(kAllLanes, pair.x + pair.y);
      if (lane_id() == 0) group_sums[first / kWarpSize + warp_id()] = sum;
    }
    __syncthreads();
    if (warp_id() == 0) {
      const std::uint32_t group = find_group(better, rank, round);
      find_bin(group, better, rank, round);
    }
    __syncthreads();
    return cut;
  }

  /// After `find_cut`: how many scores another block has in the bins before `bin`. A warp calls it.
  [[nodiscard]] __device__ __forceinline__ std::uint32_t count_before(std::uint32_t bin,
                                                                      std::uint32_t block) const {
    const std::uint32_t lane = lane_id();
    const uint2 pair = reinterpret_cast<const uint2*>(all_bins_of_group.words[block])[lane];
    const std::uint32_t groups = lane < bin / kGroupBins ? all_group_sums.words[block][lane] : 0;
    return __reduce_add_sync(kAllLanes, groups + (2 * lane < bin % kGroupBins ? pair.x : 0) +
                                            (2 * lane + 1 < bin % kGroupBins ? pair.y : 0));
  }

 private:
  /// Adds the groups before the one that it returns to `better`.
  __device__ __forceinline__ std::uint32_t find_group(std::uint32_t& better, std::uint32_t rank,
                                                      std::uint32_t round) {
    const auto* sums = all_group_sums.run(group_sums, round);
    std::uint32_t sum = 0;
#pragma unroll
    for (std::uint32_t block = 0; block < Team::kMaxSize; ++block)
      sum += has_block<Team>(block) ? sums[block][lane_id()] : 0;
    const bool is_better = better + warp_scan(sum) < rank;
    better += __reduce_add_sync(kAllLanes, is_better ? sum : 0);
    return __popc(__ballot_sync(kAllLanes, is_better ? 1 : 0));
  }

  __device__ __forceinline__ void find_bin(std::uint32_t group, std::uint32_t better,
                                           std::uint32_t rank, std::uint32_t round) {
    const std::uint32_t first_bin = group * kGroupBins;
    const auto* counts = all_bins_of_group.run(bins + first_bin, round);
    uint2 sums = make_uint2(0, 0);
#pragma unroll
    for (std::uint32_t block = 0; block < Team::kMaxSize; ++block) {
      const auto* pairs = reinterpret_cast<const uint2*>(counts[block]);
      const uint2 pair = has_block<Team>(block) ? pairs[lane_id()] : make_uint2(0, 0);
      sums = make_uint2(sums.x + pair.x, sums.y + pair.y);
    }
    const std::uint32_t through = better + warp_scan(sums.x + sums.y);
    const bool is_odd = through - sums.y < rank;
    const std::uint32_t count = is_odd ? sums.y : sums.x;
    const std::uint32_t before = through - sums.y - (is_odd ? 0 : sums.x);
    const bool found = before < rank && rank <= through;
    const std::uint32_t bin = 2 * lane_id() + (is_odd ? 1 : 0);
    std::uint32_t earlier = 0;
    if constexpr (Team::kMaxSize > 1) {
      const std::uint32_t found_bin = __reduce_add_sync(kAllLanes, found ? bin : 0);
      earlier =
          __reduce_add_sync(kAllLanes, lane_id() < Team::rank() ? counts[lane_id()][found_bin] : 0);
    }
    if (found) cut = {.bin = first_bin + bin, .better = before, .count = count, .earlier = earlier};
  }
};

// NOLINTEND(*-avoid-c-arrays)

}  // namespace kvferry::detail::topk
