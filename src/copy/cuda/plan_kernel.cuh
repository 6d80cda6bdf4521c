// The kernel that runs a plan. The tile shape is a template parameter, so that bench/tune_copy.cu
// can sweep it.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>

#include "copy/cuda/words.cuh"
#include "layout/piece.hpp"
#include "runtime/cuda/warp.cuh"

namespace kvferry::detail::gpu {

// NOLINTBEGIN(*-avoid-c-arrays): std::array's members are not device functions.

/// A thread block moves one tile at a time; each thread has `Loads` words in flight.
template <std::uint32_t Threads, std::uint32_t Loads, std::uint32_t MinBlocks>
struct TileShape {
  static constexpr std::uint32_t kThreads = Threads;
  static constexpr std::uint32_t kLoads = Loads;
  static constexpr std::uint32_t kMinBlocks = MinBlocks;
  static constexpr std::uint32_t kBytes = sizeof(uint4) * Threads * Loads;
};

/// One warp visits up to `Loads` x 32 words from bytes [start, stop) of a piece. For each word it
/// calls `load(addresses)`, and later `use(addresses, word)` with the result.
template <typename Tiling, typename Word, typename Load, typename Use>
__device__ __forceinline__ void visit_words(const PlanView& plan, const Piece& piece,
                                            std::uint32_t start, std::uint32_t stop,
                                            const Load& load, const Use& use) {
  constexpr std::uint32_t kStep = kWarpSize * sizeof(Word);
  const std::uint32_t lane = lane_id();
  const std::uint32_t last = min(stop, start + Tiling::kLoads * kStep) - sizeof(Word);
  const std::uint32_t first_flat_row = piece.row_bytes.quotient(start);
  const std::uint32_t more_rows = piece.row_bytes.quotient(last) - first_flat_row;

  // Each lane looks up one row for the whole warp, unless the words span more rows than lanes.
  const bool rows_in_lanes = more_rows < kWarpSize;
  AddressPair lane_row;
  if (rows_in_lanes) lane_row = plan.locate(piece, first_flat_row + min(lane, more_rows));

  // Every load is issued before the first store. Lanes past the end reload the last word.
  Word words[Tiling::kLoads];
  AddressPair addresses[Tiling::kLoads];
#pragma unroll
  for (std::uint32_t i = 0; i < Tiling::kLoads; ++i) {
    std::uint32_t offset = min(last, start + i * kStep + lane * std::uint32_t{sizeof(Word)});
    const std::uint32_t flat_row = piece.row_bytes.split(offset);
    const auto owner = static_cast<int>(flat_row - first_flat_row);
    const AddressPair row =
        rows_in_lanes
            ? AddressPair{.source = __shfl_sync(kAllLanes, lane_row.source, owner),
                          .destination = __shfl_sync(kAllLanes, lane_row.destination, owner)}
            : plan.locate(piece, flat_row);
    const AddressPair delta = PlanView::within_row(piece, offset);
    addresses[i] = {.source = row.source + delta.source,
                    .destination = row.destination + delta.destination};
    words[i] = load(addresses[i]);
  }
#pragma unroll
  for (std::uint32_t i = 0; i < Tiling::kLoads; ++i) {
    if (start + i * kStep + lane * sizeof(Word) <= last) use(addresses[i], words[i]);
  }
}

template <typename Tiling, typename Word>
__device__ __forceinline__ void move_words(const PlanView& plan, const Piece& piece,
                                           std::uint32_t start, std::uint32_t stop) {
  visit_words<Tiling, Word>(
      plan, piece, start, stop,
      [](AddressPair at) { return __ldcg(reinterpret_cast<const Word*>(at.source)); },
      [](AddressPair at, Word word) { __stcg(reinterpret_cast<Word*>(at.destination), word); });
}

/// Divides bytes [start, stop) among the block's warps, and calls `visit(start)` for each part that
/// belongs to this warp.
template <typename Tiling, typename Word, typename Visit>
__device__ __forceinline__ void for_each_warp_start(std::uint32_t start, std::uint32_t stop,
                                                    const Visit& visit) {
  constexpr std::uint32_t kWarpBytes = Tiling::kLoads * kWarpSize * sizeof(Word);
  constexpr std::uint32_t kBlockBytes = Tiling::kLoads * Tiling::kThreads * sizeof(Word);
#pragma unroll 1
  for (start += warp_id() * kWarpBytes; start < stop; start += kBlockBytes) {
    visit(start);
  }
}

/// Calls `visit(piece, start, stop, Word{})` for each piece in each of this block's tiles.
template <typename Tiling, typename Visit>
__device__ __forceinline__ void for_each_tile(const PlanView& plan, Chunk chunk,
                                              const Visit& visit) {
  const std::uint64_t step = std::uint64_t{gridDim.x} * Tiling::kBytes;
  for (std::uint64_t tile = chunk.start + std::uint64_t{blockIdx.x} * Tiling::kBytes;
       tile < chunk.stop; tile += step) {
    const std::uint64_t end = tile + Tiling::kBytes;
    plan.for_each_piece({.start = tile, .stop = end < chunk.stop ? end : chunk.stop},
                        [&](const Piece& piece, std::uint32_t start, std::uint32_t stop) {
                          with_word(piece.word_bytes,
                                    [&](auto word) { visit(piece, start, stop, word); });
                        });
  }
}

template <typename Tiling>
__device__ __forceinline__ void move_tiles(const PlanView& plan, Chunk chunk) {
  for_each_tile<Tiling>(
      plan, chunk,
      [&]<typename Word>(const Piece& piece, std::uint32_t start, std::uint32_t stop, Word) {
        for_each_warp_start<Tiling, Word>(start, stop, [&](std::uint32_t warp_start) {
          move_words<Tiling, Word>(plan, piece, warp_start, stop);
        });
      });
}

/// A plan's image, passed by value in the launch parameters.
template <std::size_t Bytes>
struct alignas(16) InlineImage {
  std::byte bytes[Bytes];
};

template <typename Tiling>
__global__ void __launch_bounds__(Tiling::kThreads, Tiling::kMinBlocks)
    run_uploaded_plan(PlanView plan, Chunk chunk) {
  __builtin_assume(__isGlobal(plan.image));
  move_tiles<Tiling>(plan, chunk);
}

template <typename Tiling, std::size_t Bytes>
__global__ void __launch_bounds__(Tiling::kThreads, Tiling::kMinBlocks)
    run_inline_plan(PlanView plan, Chunk chunk, const __grid_constant__ InlineImage<Bytes> image) {
  plan.image = image.bytes;
  move_tiles<Tiling>(plan, chunk);
}

// NOLINTEND(*-avoid-c-arrays)

}  // namespace kvferry::detail::gpu
