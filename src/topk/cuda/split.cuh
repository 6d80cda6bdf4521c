// Selects from a row that fits in a cluster's registers. Each block holds one slice of the row, and
// the sum of the blocks' histograms gives the exact cut. So there is no guess to verify, and each
// block writes its own winners.
#pragma once

#include <cstdint>

#include "topk/cuda/guess.cuh"
#include "topk/cuda/refine.cuh"

namespace kvferry::detail::topk {

// NOLINTBEGIN(*-avoid-c-arrays): std::array's members are not device functions.

/// A number of scores, in the whole row and in the slices before this block's.
struct SplitCount {
  std::uint32_t all;
  std::uint32_t earlier;
};

/// A block's shared state. A "finalist" is a score in the bin that holds rank k.
struct SplitState {
  std::uint64_t finalist_keys[kMaxPairwise];  ///< Of the whole row, in the order of the slices.
  std::uint32_t bin;
  SplitCount certain;  ///< The scores in better bins.
  SplitCount finalists;
  std::uint32_t own_winners;
  std::uint32_t own_finalists;
  std::uint32_t earlier_finalists_that_won;
};

template <typename Format, std::uint32_t Threads, typename Team>
struct SplitSelection {
  using Shared = BlockState<Threads>;
  using Items = RegisterItems<Threads>;

  Shared* block;
  SplitState* state;
  std::uint32_t* winners;  ///< Room for k indices, which count from the slice's start.
  std::uint32_t* scratch;  ///< Room for k more.
  Row<Format> row;
  std::uint32_t k;

  [[nodiscard]] __device__ __forceinline__ bool fits() const {
    return row.count <= Team::size() * Items::kCapacity;
  }

  /// Calls `emit(place, index)` for each winner, in some block. Returns false in all blocks, with
  /// nothing emitted, if there are too many finalists to rank.
  template <typename Emit>
  [[nodiscard]] __device__ __forceinline__ bool run(bool sorted, const Emit& emit) const {
    // All blocks fit their scale to the same sample, so they agree on it without communicating.
    const auto sample =
        Sample<Format, Threads>{.body = AlignedBody<Format>::of(row), .doublings = 0, .seed = 0}
            .load_items();
    const Items items = load_row<Threads>(slice());
    if (threadIdx.x == 0)
      state->own_winners = state->own_finalists = state->earlier_finalists_that_won = 0;
    const auto scale = LinearScale<Shared>::fit(*block, sample);
    count_items(*block, items, scale);
    block->sum_warps();
    Team::sync();
    if (warp_id() == 0) find_cut_of_team();
    __syncthreads();
    if (state->finalists.all > kMaxPairwise || state->bin == Shared::kBins - 1) {
      Team::sync();  // Other blocks may still be reading this block's histogram.
      return false;
    }
    collect(items, scale);
    if (sorted) {
      emit_in_order(emit);
    } else {
      emit_unordered(emit);
    }
    return true;
  }

 private:
  [[nodiscard]] __device__ __forceinline__ std::uint32_t slice_length() const {
    return 4 * ((row.count + 4 * Team::size() - 1) / (4 * Team::size()));
  }
  [[nodiscard]] __device__ __forceinline__ std::uint32_t slice_start() const {
    return min(Team::rank() * slice_length(), row.count);
  }
  [[nodiscard]] __device__ __forceinline__ Row<Format> slice() const {
    return {.data = row.data + slice_start(),
            .count = min(slice_length(), row.count - slice_start())};
  }

  static __device__ __forceinline__ void add(SplitCount& sum, std::uint32_t amount,
                                             std::uint32_t rank) {
    sum.all += amount;
    sum.earlier += rank < Team::rank() ? amount : 0;
  }

  /// One warp reads the other blocks' histograms, in two steps since whole ones would take too
  /// long: first the sum of each warp's bins, and then only the bins of one warp.
  __device__ __forceinline__ void find_cut_of_team() const {
    SplitCount coarse{};
    if (lane_id() < Shared::kWarps) {
#pragma unroll 8
      for (std::uint32_t rank = 0; rank < Team::size(); ++rank)
        add(coarse, *Team::address_in(rank, block->totals + lane_id()), rank);
    }
    const bool is_better = warp_scan(coarse.all) < k;
    const std::uint32_t quad =
        __popc(__ballot_sync(kAllLanes, is_better ? 1 : 0)) * kWarpSize + lane_id();

    SplitCount bins[4]{};
#pragma unroll 4
    for (std::uint32_t rank = 0; rank < Team::size(); ++rank) {
      const uint4 counts = *Team::address_in(rank, reinterpret_cast<uint4*>(block->bins) + quad);
      add(bins[0], counts.x, rank);
      add(bins[1], counts.y, rank);
      add(bins[2], counts.z, rank);
      add(bins[3], counts.w, rank);
    }
    const auto before_own_bins = [&](std::uint32_t SplitCount::* field) {
      const std::uint32_t sum = bins[0].*field + bins[1].*field + bins[2].*field + bins[3].*field;
      return __reduce_add_sync(kAllLanes, is_better ? coarse.*field : 0) + warp_scan(sum) - sum;
    };
    SplitCount before{.all = before_own_bins(&SplitCount::all),
                      .earlier = before_own_bins(&SplitCount::earlier)};
#pragma unroll
    for (std::uint32_t i = 0; i < 4; ++i) {
      if (before.all < k && k <= before.all + bins[i].all) {
        state->bin = 4 * quad + i;
        state->certain = before;
        state->finalists = bins[i];
      }
      before = {.all = before.all + bins[i].all, .earlier = before.earlier + bins[i].earlier};
    }
  }

  /// Lists the slice's certain winners, and gives its finalists to every block.
  __device__ __forceinline__ void collect(const Items& items,
                                          const LinearScale<Shared>& scale) const {
    const std::uint32_t cut = state->bin;
    std::uint32_t certain = 0;  // A bit for each of this thread's items.
    std::uint32_t bit = 1;
    items.for_each([&](const Quad& quad, std::uint32_t slot) {
#pragma unroll
      for (std::uint32_t i = 0; i < 4; ++i, bit *= 2) {
        const std::uint32_t bin = scale.bin(items, quad.at[i], slot + i);
        certain |= bin < cut ? bit : 0;
        if (bin == cut) [[unlikely]]
          share_finalist(rank_key(quad.at[i], slice_start() + slot + i));
      }
    });
    const std::uint32_t count = __popc(certain);
    const std::uint32_t first =
        add_on_first_lane(&state->own_winners, __reduce_add_sync(kAllLanes, count));
    std::uint32_t place = warp_scan(count) - count + __shfl_sync(kAllLanes, first, 0);
    for (; certain != 0; certain &= certain - 1) {
      const auto item = static_cast<std::uint32_t>(__ffs(static_cast<int>(certain)) - 1);
      winners[place++] = Items::slot_of(item / 4) + item % 4;
    }
  }

  __device__ __forceinline__ void share_finalist(std::uint64_t key) const {
    const std::uint32_t place = state->finalists.earlier + atomicAdd(&state->own_finalists, 1U);
#pragma unroll 1
    for (std::uint32_t rank = 0; rank < Team::size(); ++rank)
      *Team::address_in(rank, state->finalist_keys + place) = key;
  }

  /// Ranks the finalists from `first` to this block's last. For each that wins, one thread calls
  /// `visit(number, place, index)`.
  template <typename Visit>
  __device__ __forceinline__ void rank_finalists(std::uint32_t first, const Visit& visit) const {
    const auto key_at = [&](std::uint32_t i) { return state->finalist_keys[i]; };
    const std::uint32_t stop = state->finalists.earlier + state->own_finalists;
#pragma unroll 1
    for (std::uint32_t i = first + warp_id(); i < stop; i += Shared::kWarps) {
      const std::uint32_t place =
          state->certain.all + count_better(key_at(i), state->finalists.all, key_at);
      if (lane_id() == 0 && place < k) visit(i, place, index_of_rank_key(key_at(i)));
    }
  }

  template <typename Emit>
  __device__ __forceinline__ void emit_unordered(const Emit& emit) const {
    Team::arrive(true);
    __syncthreads();
#pragma unroll 1
    for (std::uint32_t i = threadIdx.x; i < state->own_winners; i += Threads)
      emit(state->certain.earlier + i, slice_start() + winners[i]);
    Team::wait();
    rank_finalists(state->finalists.earlier, [&](std::uint32_t, std::uint32_t place,
                                                 std::uint32_t index) { emit(place, index); });
  }

  /// The slices are in order, so each block sorts only its own winners.
  template <typename Emit>
  __device__ __forceinline__ void emit_in_order(const Emit& emit) const {
    Team::sync();
    rank_finalists(0, [&](std::uint32_t number, std::uint32_t, std::uint32_t index) {
      if (number < state->finalists.earlier) {
        atomicAdd(&state->earlier_finalists_that_won, 1U);
      } else {
        winners[atomicAdd(&state->own_winners, 1U)] = index - slice_start();
      }
    });
    __syncthreads();
    const std::uint32_t first = state->certain.earlier + state->earlier_finalists_that_won;
    emit_sorted(*block, winners, state->own_winners, slice_length(), scratch,
                [&](std::uint32_t place, std::uint32_t index) {
                  emit(first + place, slice_start() + index);
                });
  }
};

// NOLINTEND(*-avoid-c-arrays)

}  // namespace kvferry::detail::topk
