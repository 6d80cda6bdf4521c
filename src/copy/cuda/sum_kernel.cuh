// The kernel that computes the checksum of a plan's cells.
#pragma once

#include <cstdint>
#include <cub/block/block_reduce.cuh>

#include "copy/checksum.hpp"
#include "copy/cuda/plan_kernel.cuh"

namespace kvferry::detail::gpu {

template <typename Word>
__device__ __forceinline__ std::uint64_t sum_word(std::uint64_t position, Word word) {
  if constexpr (sizeof(Word) == 16) {
    return checksum::of_line(position, word.x, word.y, word.z, word.w);
  } else if constexpr (sizeof(Word) == 8) {
    return checksum::of_bytes(position, word.x) + checksum::of_bytes(position + 4, word.y);
  } else {
    return checksum::of_bytes(position, word);
  }
}

/// This thread's partial sum over bytes [start, stop) of a piece. The plan has no linear buffer, so
/// the linear side's addresses are positions in the linear order.
template <typename Tiling, typename Word>
__device__ __forceinline__ std::uint64_t sum_piece(const PlanView& plan, const Piece& piece,
                                                   std::uint32_t start, std::uint32_t stop) {
  const bool gather = piece.source.bases != 0;
  std::uint64_t sum = 0;
  for_each_warp_start<Tiling, Word>(start, stop, [&](std::uint32_t warp_start) {
    visit_words<Tiling, Word>(
        plan, piece, warp_start, stop,
        [&](AddressPair at) {
          return __ldcg(reinterpret_cast<const Word*>(gather ? at.source : at.destination));
        },
        [&](AddressPair at, Word word) {
          sum += sum_word(gather ? at.destination : at.source, word);
        });
  });
  return sum;
}

/// Each block writes its sum to `partial_sums`.
template <typename Tiling>
__global__ void __launch_bounds__(Tiling::kThreads)
    sum_plan(PlanView plan, Chunk chunk, std::uint64_t* partial_sums) {
  __builtin_assume(__isGlobal(plan.image));
  std::uint64_t sum = 0;
  for_each_tile<Tiling>(
      plan, chunk,
      [&]<typename Word>(const Piece& piece, std::uint32_t start, std::uint32_t stop, Word) {
        sum += sum_piece<Tiling, Word>(plan, piece, start, stop);
      });
  sum = cub::BlockReduce<std::uint64_t, Tiling::kThreads>().Sum(sum);
  if (threadIdx.x == 0) partial_sums[blockIdx.x] = sum;
}

}  // namespace kvferry::detail::gpu
