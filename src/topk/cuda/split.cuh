// Selects from a row that fits in a team's registers. Each block holds one slice of the row, and
// the sum of the blocks' histograms gives the exact cut. So there is no guess to verify, and each
// block writes its own winners.
//
// A "finalist" is a score in the bin that holds rank k. The padding after the row counts as scores:
// it is NaN and comes last, so it never wins.
#pragma once

#include <cstdint>

#include "topk/cuda/guess.cuh"
#include "topk/cuda/item_set.cuh"
#include "topk/cuda/refine.cuh"
#include "topk/cuda/result_row.cuh"
#include "topk/cuda/team_histogram.cuh"
#include "topk/sample.hpp"

namespace kvferry::detail::topk {

// NOLINTBEGIN(*-avoid-c-arrays): std::array's members are not device functions.

template <typename Format, std::uint32_t Threads, typename Team>
class SplitSelection {
 public:
  __device__ __forceinline__ SplitSelection(std::byte* shared, Row<Format> row, std::uint32_t k)
      : state_(reinterpret_cast<State*>(shared)), row_(row), k_(k) {
    static_assert(sizeof(State) <= SharedLayout::kSplitBytes);
    const std::uint32_t length = 4 * Team::share_of((row.count + 3) / 4);
    start_ = min(Team::rank() * length, row.count);
    slice_ = {.data = row.data + start_, .count = min(length, row.count - start_)};
  }

  __device__ __forceinline__ void run(ResultRow result) {
    const Sample sample = warp_id() == 0 ? load_sample() : Sample{};
    items_ = load_row<Threads>(slice_);
    prepare();
    if (warp_id() == 0) fit_scale(sample);
    __syncthreads();
    narrow_linearly();
    if (cut_.count > kMaxFinalists) [[unlikely]] {
      slow_path(state_, row_, k_, winners_, finalists_, result);
      return;
    }
    if (kAlone || result.problem->deterministic) {
      add_winning_finalists();
      write_in_order(result);
    } else {
      write_unordered(result);
    }
  }

 private:
  using Histogram = TeamHistogram<Threads, Team>;
  using Set = ItemSet<Threads>;

  static constexpr bool kAlone = Team::kMaxSize == 1;
  /// As many are ranked by comparing all pairs.
  static constexpr std::uint32_t kMaxFinalists = 256;
  /// With as many scores for each winner, most threads have one winner or none.
  static constexpr std::uint32_t kSparse = 16;

  /// A block's shared memory starts with this. Room for the slots of k winners follows.
  struct State {
    Histogram histogram;
    std::uint64_t finalist_keys[kMaxFinalists];  ///< Of the whole row, in the order of the slices.
    Mailbox finalists;
    std::uint32_t winning_finalists[Threads];  ///< Each thread's bits of that set.
    uint2 warp_bounds[kWarpSize];
    uint2 all_bounds[Team::kMaxSize];
    Mailbox bounds;
    std::uint32_t warp_counts[kWarpSize];
    LinearScale<Histogram> scale;
    std::uint32_t own_finalists;
    std::uint32_t own_winners;
    std::uint32_t earlier_winners;  ///< In the slices before this block's.
  };

  struct Sample {
    Format::Vector vectors[2];
  };

  /// All blocks fit their scale to the same sample, so they agree on it without communicating.
  [[nodiscard]] __device__ __forceinline__ Sample load_sample() const {
    const auto body = AlignedBody<Format>::of(row_);
    const auto read = [&](std::uint32_t stratum) {
      const std::uint32_t quad = sample_position(stratum, 6, body.quads, 0);
      return row_.count >= 8 ? __ldg(body.vectors + quad) : Format::nan_padding();
    };
    return {{read(2 * lane_id()), read(2 * lane_id() + 1)}};
  }

  __device__ __forceinline__ void prepare() {
    state_->histogram.clear();
    state_->winning_finalists[threadIdx.x] = 0;
    if (threadIdx.x == Threads - 1) {
      state_->own_finalists = state_->own_winners = state_->earlier_winners = 0;
      if constexpr (!kAlone) {
        state_->histogram.all_group_sums.mailbox.open();
        state_->histogram.all_bins_of_group.mailbox.open();
        state_->bounds.open();
        state_->finalists.open();
      }
    }
    Team::arrive(false);
    Team::wait();
  }

  /// If few scores win, the cut is almost surely above the least of the lanes' maxima, and may be
  /// above the whole sample. The scale then leaves most scores in its last bin, which is cheap.
  __device__ __forceinline__ void fit_scale(const Sample& sample) const {
    float low = FLT_MAX;
    float high = -FLT_MAX;
#pragma unroll
    for (const auto& vector : sample.vectors) {
#pragma unroll
      for (const float score : Format::to_float(vector).at) {
        if (!(fabsf(score) <= FLT_MAX)) continue;
        low = fminf(low, score);
        high = fmaxf(high, score);
      }
    }
    const bool few_win = row_.count >= 8 * k_;
    if (few_win) low = fmaxf(low, high);
    low = score_of_key(__reduce_min_sync(kAllLanes, key_of_score(low)));
    high = score_of_key(__reduce_max_sync(kAllLanes, key_of_score(high)));
    const auto scale = LinearScale<Histogram>::over(low, (few_win ? 1.75F : 1) * (high - low));
    if (lane_id() == 0) state_->scale = scale;
  }

  /// Finds the next cut in the histogram, and counts the winners that earlier slices gain by it.
  __device__ __forceinline__ void find_cut() {
    cut_ = state_->histogram.find_cut(cut_.better, k_, round_++);
    if (warp_id() < Team::rank()) {
      add_on_first_lane(&state_->earlier_winners,
                        state_->histogram.count_before(cut_.bin, warp_id()));
    }
  }

  __device__ __forceinline__ void narrow_linearly() {
    using Scale = LinearScale<Histogram>;
    const Scale scale = state_->scale;
    Set::for_each_item(items_, [&](float score, std::uint32_t) {
      atomicAdd(&state_->histogram.bins[scale.bin(items_, score, 0)], 1U);
    });
    find_cut();
    // The sets are built in floats, which an SM handles twice as fast as integers. Steps are whole
    // numbers, so a saturated difference is 0 or 1.
    const float first_step = kWholeNumbers + static_cast<float>(4 * cut_.bin);
    float better = kWholeNumbers;
    float not_worse = kWholeNumbers;
    Set::for_each_item(items_, [&](float score, std::uint32_t bit) {
      const float step = scale.step(score);
      better = fmaf(__saturatef(first_step - step), static_cast<float>(bit), better);
      not_worse = fmaf(__saturatef(first_step + 4 - step), static_cast<float>(bit), not_worse);
    });
    winners_.bits = __float_as_uint(better) & 0xFFFFU;
    finalists_.bits = __float_as_uint(not_worse) ^ __float_as_uint(better);
  }

  /// Continues with too many finalists. Inlined, it would make the usual case spill registers.
  static __device__ __noinline__ void slow_path(State* state, Row<Format> row, std::uint32_t k,
                                                Set winners, Set finalists, ResultRow result) {
    __builtin_assume(__isShared(state) != 0);
    SplitSelection self(reinterpret_cast<std::byte*>(state), row, k);
    self.items_ = load_row<Threads>(self.slice_);
    self.winners_ = winners;
    self.finalists_ = finalists;
    self.cut_ = state->histogram.cut;
    self.round_ = 1;
    if (self.narrow_by_keys()) {
      self.add_winning_finalists();
    } else {
      self.take_first_finalists();
    }
    self.write_in_order(result);
  }

  /// Radix selection, for when ties, outliers or NaN make too many finalists. Returns false if too
  /// many are left because all of them are equal.
  __device__ __forceinline__ bool narrow_by_keys() {
#pragma unroll 1
    do {
      const uint2 bounds = bounds_of_finalists();
      if (bounds.x == bounds.y) return false;
      const std::uint32_t shift = shift_for<Histogram>(bounds.y - bounds.x);
      const auto for_each_finalist = [&, members = finalists_.bits](const auto& visit) {
        Set::for_each_item(items_, [&](float score, std::uint32_t bit) {
          if ((members & bit) != 0) visit((bounds.y - key_of_score(score)) >> shift, bit);
        });
      };
      for_each_finalist(
          [&](std::uint32_t bin, std::uint32_t) { atomicAdd(&state_->histogram.bins[bin], 1U); });
      find_cut();
      for_each_finalist([&](std::uint32_t bin, std::uint32_t bit) {
        if (bin < cut_.bin) winners_.bits |= bit;
        if (bin != cut_.bin) finalists_.bits ^= bit;
      });
    } while (cut_.count > kMaxFinalists);
    return true;
  }

  /// The least and the most of their keys. Also clears the histogram.
  __device__ __forceinline__ uint2 bounds_of_finalists() {
    const auto of_warp = [](uint2 bounds) {
      return make_uint2(__reduce_min_sync(kAllLanes, bounds.x),
                        __reduce_max_sync(kAllLanes, bounds.y));
    };
    uint2 bounds = make_uint2(~0U, 0);
    Set::for_each_item(items_, [&](float score, std::uint32_t bit) {
      if ((finalists_.bits & bit) == 0) return;
      bounds = make_uint2(min(bounds.x, key_of_score(score)), max(bounds.y, key_of_score(score)));
    });
    bounds = of_warp(bounds);
    if (lane_id() == 0) state_->warp_bounds[warp_id()] = bounds;
    state_->histogram.clear();
    __syncthreads();
    bounds = of_warp(state_->warp_bounds[lane_id() % (Threads / kWarpSize)]);
    if constexpr (kAlone) return bounds;

    if (threadIdx.x < Team::size()) {
      auto* own = reinterpret_cast<std::uint64_t*>(state_->all_bounds + Team::rank());
      state_->bounds.send(threadIdx.x, own, std::uint64_t{bounds.y} << 32U | bounds.x);
    }
    if (threadIdx.x == 0) state_->bounds.expect(Team::size() * sizeof bounds);
    state_->bounds.wait(round_ - 1);
    return of_warp(state_->all_bounds[min(lane_id(), Team::size() - 1)]);
  }

  /// Of equal finalists, the earliest win.
  __device__ __forceinline__ void take_first_finalists() {
    const std::uint32_t wanted = k_ - cut_.better;
    if (threadIdx.x == 0) atomicAdd(&state_->earlier_winners, min(wanted, cut_.earlier));
    const auto numbering = finalists_.number(state_->warp_counts);
#pragma unroll
    for (std::uint32_t quad = 0; quad < RegisterItems<Threads>::kQuads; ++quad) {
      std::uint32_t place = cut_.earlier + numbering.first_in_quad[quad];
      finalists_.for_each_in(quad, [&](std::uint32_t bit) {
        if (place++ < wanted) winners_.bits |= bit;
      });
    }
    __syncthreads();
  }

  /// Lists the block's finalists, and sends them to each other block by one warp. Returns how many
  /// they are. It has a barrier, after which `earlier_winners` counts all but finalists.
  [[nodiscard]] __device__ __forceinline__ std::uint32_t share_finalists() const {
    std::uint64_t* own = state_->finalist_keys + cut_.earlier;
    finalists_.for_each_of_few(items_, [&](float score, std::uint32_t slot) {
      own[add_one(&state_->own_finalists)] = rank_key(score, start_ + slot);
    });
    __syncthreads();
    if constexpr (kAlone) return cut_.count;
    const std::uint32_t count = state_->own_finalists;
    if (warp_id() == Team::rank()) {
      if (lane_id() == 0) state_->finalists.expect((cut_.count - count) * sizeof *own);
    } else if (warp_id() < Team::size()) {
#pragma unroll 1
      for (std::uint32_t i = lane_id(); i < count; i += kWarpSize)
        state_->finalists.send(warp_id(), own + i, own[i]);
    }
    return count;
  }

  /// Ranks the row's finalists from `first` to `stop`, with a warp for each. The warp calls
  /// `visit(number, place, index)` if its finalist wins.
  template <typename Visit>
  __device__ __forceinline__ void rank_finalists(std::uint32_t first, std::uint32_t stop,
                                                 const Visit& visit) const {
    if constexpr (!kAlone) state_->finalists.wait(0);
    const auto key_at = [&](std::uint32_t i) { return state_->finalist_keys[i]; };
#pragma unroll 1
    for (std::uint32_t i = first + warp_id(); i < stop; i += Threads / kWarpSize) {
      const std::uint32_t place = cut_.better + count_better(key_at(i), cut_.count, key_at);
      if (place < k_) visit(i, place, index_of_rank_key(key_at(i)));
    }
  }

  /// In a cluster: each warp writes its certain winners while the finalists travel.
  __device__ __forceinline__ void write_unordered(ResultRow result) const {
    const std::uint32_t own_finalists = share_finalists();
    const std::uint32_t count = __popc(winners_.bits);
    const std::uint32_t in_warp = __reduce_add_sync(kAllLanes, count);
    const std::uint32_t taken = add_on_first_lane(&state_->own_winners, in_warp);
    const std::uint32_t before = warp_scan(count) - count;
    const std::uint32_t first = __shfl_sync(kAllLanes, taken, 0);
    winners_.list(winner_slots() + first + before, row_.count >= kSparse * k_);
    __syncwarp();
    result.write<kWarpSize>(first + state_->earlier_winners, in_warp,
                            [&](std::uint32_t i) { return start_ + winner_slots()[first + i]; });
    rank_finalists(cut_.earlier, cut_.earlier + own_finalists,
                   [&](std::uint32_t, std::uint32_t place, std::uint32_t index) {
                     result.write<kWarpSize>(place, 1, [&](std::uint32_t) { return index; });
                   });
  }

  __device__ __forceinline__ void add_winning_finalists() {
    const std::uint32_t stop = cut_.earlier + share_finalists();
    rank_finalists(0, stop, [&](std::uint32_t number, std::uint32_t, std::uint32_t index) {
      const bool is_own = number >= cut_.earlier;
      std::uint32_t* of_thread = state_->winning_finalists + Set::thread_of(index - start_);
      add_on_first_lane(is_own ? of_thread : &state_->earlier_winners,
                        is_own ? Set::bit_of(index - start_) : 1);
    });
    __syncthreads();
    winners_.bits |= state_->winning_finalists[threadIdx.x];
  }

  __device__ __forceinline__ void write_in_order(ResultRow result) const {
    const auto numbering = winners_.number(state_->warp_counts);
#pragma unroll
    for (std::uint32_t quad = 0; quad < RegisterItems<Threads>::kQuads; ++quad) {
      if (RegisterItems<Threads>::slot_of(quad) >= items_.count) break;
      winners_.list_quad(quad, winner_slots() + numbering.first_in_quad[quad]);
    }
    const std::uint32_t first = kAlone ? 0 : state_->earlier_winners;
    __syncthreads();
    result.write<Threads>(first, numbering.total,
                          [&](std::uint32_t i) { return start_ + winner_slots()[i]; });
  }

  [[nodiscard]] __device__ __forceinline__ std::uint32_t* winner_slots() const {
    return reinterpret_cast<std::uint32_t*>(state_ + 1);
  }

  State* state_;
  Row<Format> row_;
  std::uint32_t k_;
  std::uint32_t start_;
  Row<Format> slice_;
  RegisterItems<Threads> items_;
  Set winners_;
  Set finalists_;
  TeamCut cut_{};
  std::uint32_t round_ = 0;
};

// NOLINTEND(*-avoid-c-arrays)

}  // namespace kvferry::detail::topk
