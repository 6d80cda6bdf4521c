// The top-k kernel. One block, or one cluster of blocks, selects each row; the row's length decides
// how.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "topk/cuda/refine.cuh"
#include "topk/cuda/search.cuh"
#include "topk/cuda/split.cuh"

namespace kvferry::detail::topk {

struct KernelArgs : Problem {
  std::uint32_t longest_for_small_sample;
};

/// Selects one row. Most rows take the fast path, which has no retry loop and spills no registers.
/// A crowded bin or a wrong guess diverts to `slow_path`, a copy of the same code that is not
/// inlined.
template <typename Format, std::uint32_t Threads, KernelRoute::Kind Kind>
class RowSelection {
 public:
  __device__ __forceinline__ RowSelection(const KernelArgs& problem, std::byte* shared)
      : problem_(&problem),
        shared_(shared),
        layout_(SharedLayout::of(Threads, kStreams, problem.k)),
        row_index_(problem.first_row + Team::team_index()) {
    const RowExtent extent = problem.extent(row_index_);
    row_ = {.data = static_cast<const Format::Element*>(problem.scores) + extent.offset,
            .count = extent.count};
  }

  __device__ __forceinline__ void run() const {
    if (!is_long() && Team::rank() != 0) return;
    if (row_.count <= problem_->k) {
#pragma unroll 1
      for (std::uint32_t place = threadIdx.x; place < problem_->k; place += Threads) {
        result().data()[place] = place < row_.count ? problem_->result(row_index_, place) : -1;
      }
      return;
    }
    if (kClusters && is_long() && row_.count <= Team::size() * kMaxCandidates) {
      select_from_slices<Team>();
      return;
    }
    // For one block that way is slower, but its winners need no sorting.
    if (!is_long() && problem_->deterministic) {
      select_from_slices<SingleBlock>();
      return;
    }
    FirstCut<Shared> first{};
    const std::uint32_t count = is_long() ? search().fast_path(first) : row_.count;
    if (kStreams && count == 0) [[unlikely]] {
      slow_path(*problem_, shared_, 0, first);
      return;
    }
    if (Team::rank() == 0) {
      const RegisterItems<Threads> loaded = load_items(count);
      first = FirstCut<Shared>::of(block(), loaded, problem_->k);
      if (crowded(first)) [[unlikely]] {
        slow_path(*problem_, shared_, count, first);
        return;
      }
      select<false>(loaded, first);
    }
    leave_team();
  }

 private:
  static constexpr bool kClusters = Kind == KernelRoute::Kind::cluster;
  using Team = std::conditional_t<kClusters, BlockCluster, SingleBlock>;
  using Shared = BlockState<Threads>;
  static constexpr bool kStreams = Kind != KernelRoute::Kind::registers;
  static constexpr std::uint32_t kMaxCandidates = RegisterItems<Threads>::kCapacity;

  [[nodiscard]] __device__ __forceinline__ bool is_long() const {
    return kStreams && row_.count > kMaxCandidates;
  }

  template <typename T>
  [[nodiscard]] __device__ __forceinline__ T* at(std::uint32_t offset) const {
    return reinterpret_cast<T*>(shared_ + offset);
  }
  [[nodiscard]] __device__ __forceinline__ Shared& block() const { return *at<Shared>(0); }
  [[nodiscard]] __device__ __forceinline__ ResultRow result() const {
    return {.problem = problem_, .number = row_index_};
  }

  template <typename Holders>
  __device__ __forceinline__ void select_from_slices() const {
    SplitSelection<Format, Threads, Holders>(shared_, row_, problem_->k).run(result());
  }

  /// Continues from `first`, the first cut of `count` items. If `count` is 0, `first` is the cut of
  /// a long row's sample, and the search for candidates continues.
  static __device__ __noinline__ void slow_path(const KernelArgs& problem, std::byte* shared,
                                                std::uint32_t count, FirstCut<Shared> first) {
    __builtin_assume(__isShared(shared) != 0);
    const RowSelection self(problem, shared);
    const bool searches_again = kStreams && count == 0;
    if (searches_again) count = self.search().slow_path(first);
    if (Team::rank() == 0) self.select_slow(count, searches_again, first);
    self.leave_team();
  }

  /// Selects among `count` items, first recomputing their cut if `needs_cut`. If `count` is 0,
  /// selects from the whole row in global memory.
  __device__ __forceinline__ void select_slow(std::uint32_t count, bool needs_cut,
                                              FirstCut<Shared> first) const {
    if (kStreams && count == 0) {
      const StreamedRow<Format, Threads> all{row_};
      select<true>(all, FirstCut<Shared>::of(block(), all, problem_->k));
      return;
    }
    const RegisterItems<Threads> loaded = load_items(count);
    if (needs_cut) {
      first = FirstCut<Shared>::of(block(), loaded, problem_->k);
    } else {
      __syncthreads();  // The shortlist overwrites the candidates' scores.
    }
    select<true>(loaded, first);
  }

  /// The leader block must not exit until the other blocks have read its candidate count.
  __device__ __forceinline__ void leave_team() const {
    if (!is_long()) return;
    Team::arrive(false);
    Team::wait();
  }

  [[nodiscard]] __device__ __forceinline__ CandidateSearch<Format, Threads, Team> search() const {
    return {.block = &block(),
            .indices = at<std::uint32_t>(layout_.indices),
            .row = row_,
            .k = problem_->k,
            .longest_for_small_sample = problem_->longest_for_small_sample};
  }

  /// Loads a short row, or the candidates of a long row, into registers.
  [[nodiscard]] __device__ __forceinline__ RegisterItems<Threads> load_items(
      std::uint32_t count) const {
    if (!is_long()) return load_row<Threads>(row_);
    RegisterItems<Threads> loaded;
    loaded.indices = at<std::uint32_t>(layout_.indices);
    loaded.fill(count, [&](std::uint32_t slot) {
      const uint4 bits = at<uint4>(layout_.scores)[slot / 4];
      return make_uint4(bits.x, slot + 1 < count ? bits.y : kNanPadding,
                        slot + 2 < count ? bits.z : kNanPadding,
                        slot + 3 < count ? bits.w : kNanPadding);
    });
    return loaded;
  }

  template <bool SlowPath, typename Items>
  __device__ __forceinline__ void select(const Items& items, FirstCut<Shared> first) const {
    const std::uint32_t k = problem_->k;
    const Shortlist list{.scores = at<float>(layout_.scores),
                         .slots = at<std::uint32_t>(layout_.slots)};
    const Cut cut = build_shortlist<SlowPath>(block(), items, first, row_.count, k,
                                              problem_->deterministic, list);
    const bool direct = !problem_->deterministic && !problem_->maps_indices;
    auto* chosen = at<std::uint32_t>(layout_.chosen);
    std::int32_t* out = result().data();
    write_winners<Shared>(items, list, cut, k,
                          direct ? reinterpret_cast<std::uint32_t*>(out) : chosen);
    if (direct) return;
    if (problem_->deterministic) {
      emit_sorted(block(), chosen, k, row_.count, list.slots,
                  [&](std::uint32_t place, std::uint32_t index) {
                    out[place] = problem_->result(row_index_, index);
                  });
      return;
    }
    __syncthreads();
    result().template write<Threads>(0, k, [&](std::uint32_t place) { return chosen[place]; });
  }

  const KernelArgs* problem_;
  std::byte* shared_;
  SharedLayout layout_;
  std::uint32_t row_index_;
  Row<Format> row_;
};

/// Brings the start of the block's row to the L2 cache. That is safe while an earlier kernel may
/// still write the row, and hides some of the latency that dominates a short row's time.
template <typename Format>
__device__ __forceinline__ void prefetch_row(const Problem& problem) {
  constexpr std::uint32_t kScoresEach = 8;  // A 32 B sector of floats for each thread.
  const std::uint32_t index = kScoresEach * threadIdx.x;
  if (index >= problem.width) return;
  const auto* scores = static_cast<const Format::Element*>(problem.scores);
  prefetch_to_l2(scores + (problem.first_row + blockIdx.x) * problem.row_stride + index);
}

template <typename Format, std::uint32_t Threads, KernelRoute::Kind Kind>
__global__ void __launch_bounds__(Threads, 1024 / Threads)
    select_rows(const __grid_constant__ KernelArgs problem) {
  extern __shared__ uint4 shared[];  // NOLINT: CUDA's own way to name it.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  if constexpr (Kind == KernelRoute::Kind::registers) prefetch_row<Format>(problem);
  // This kernel never lets the next one start early: some of the engines' kernels read a selection
  // before they wait for the kernels ahead of them.
  cudaGridDependencySynchronize();
#endif
  RowSelection<Format, Threads, Kind>(problem, reinterpret_cast<std::byte*>(shared)).run();
}

}  // namespace kvferry::detail::topk
