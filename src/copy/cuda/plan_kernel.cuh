// The kernel that runs a plan. Its shape is a template, so that bench/tune_copy.cu can sweep it.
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

/// One warp loads the `Loads` x 32 words of a piece from byte `start`, as far as `stop`, and calls
/// `use(destination, word)` for each. `orient` may swap a word's two addresses first.
template <typename Shape, typename Word, typename Orient, typename Use>
__device__ __forceinline__ void visit_words(const PlanView& plan, const Piece& piece,
                                            std::uint32_t start, std::uint32_t stop,
                                            const Orient& orient, const Use& use) {
  constexpr std::uint32_t kStep = kWarpSize * sizeof(Word);
  const std::uint32_t lane = lane_id();
  const std::uint32_t last = min(stop, start + Shape::kLoads * kStep) - sizeof(Word);
  const std::uint32_t first_line = piece.row_bytes.quotient(start);
  const std::uint32_t more_lines = piece.row_bytes.quotient(last) - first_line;

  // Each lane looks up one row for the whole warp, unless rows are too short for that.
  const bool shared = more_lines < kWarpSize;
  AddressPair mine;
  if (shared) mine = plan.locate(piece, first_line + min(lane, more_lines));

  // Every load is issued before the first store. Lanes past the end reload the last word.
  Word words[Shape::kLoads];
  std::uint64_t targets[Shape::kLoads];
#pragma unroll
  for (std::uint32_t i = 0; i < Shape::kLoads; ++i) {
    std::uint32_t offset = min(last, start + i * kStep + lane * std::uint32_t{sizeof(Word)});
    const std::uint32_t line = piece.row_bytes.split(offset);
    const auto owner = static_cast<int>(line - first_line);
    const AddressPair row =
        shared ? AddressPair{.source = __shfl_sync(kAllLanes, mine.source, owner),
                             .destination = __shfl_sync(kAllLanes, mine.destination, owner)}
               : plan.locate(piece, line);
    const AddressPair delta = PlanView::within_row(piece, offset);
    const AddressPair word = orient(AddressPair{
        .source = row.source + delta.source, .destination = row.destination + delta.destination});
    words[i] = __ldcg(reinterpret_cast<const Word*>(word.source));
    targets[i] = word.destination;
  }
#pragma unroll
  for (std::uint32_t i = 0; i < Shape::kLoads; ++i) {
    if (start + i * kStep + lane * sizeof(Word) <= last) use(targets[i], words[i]);
  }
}

template <typename Shape, typename Word>
__device__ __forceinline__ void move_words(const PlanView& plan, const Piece& piece,
                                           std::uint32_t start, std::uint32_t stop) {
  visit_words<Shape, Word>(
      plan, piece, start, stop, [](AddressPair word) { return word; },
      [](std::uint64_t target, Word word) { __stcg(reinterpret_cast<Word*>(target), word); });
}

/// Deals bytes [start, stop) to the block's warps, and tells this one where each of its parts
/// starts.
template <typename Shape, typename Word, typename Visit>
__device__ __forceinline__ void for_each_warp_start(std::uint32_t start, std::uint32_t stop,
                                                    const Visit& visit) {
  constexpr std::uint32_t kWarpBytes = Shape::kLoads * kWarpSize * sizeof(Word);
  constexpr std::uint32_t kBlockBytes = Shape::kLoads * Shape::kThreads * sizeof(Word);
#pragma unroll 1
  for (start += warp_id() * kWarpBytes; start < stop; start += kBlockBytes) {
    visit(start);
  }
}

/// Calls `visit(piece, start, stop, Word{})` for each piece in each of this block's tiles.
template <typename Shape, typename Visit>
__device__ __forceinline__ void for_each_tile(const PlanView& plan, Chunk chunk,
                                              const Visit& visit) {
  const std::uint64_t step = std::uint64_t{gridDim.x} * Shape::kBytes;
  for (std::uint64_t tile = chunk.start + std::uint64_t{blockIdx.x} * Shape::kBytes;
       tile < chunk.stop; tile += step) {
    const std::uint64_t end = tile + Shape::kBytes;
    plan.for_each_piece({.start = tile, .stop = end < chunk.stop ? end : chunk.stop},
                        [&](const Piece& piece, std::uint32_t start, std::uint32_t stop) {
                          with_word(piece.word_bytes,
                                    [&](auto word) { visit(piece, start, stop, word); });
                        });
  }
}

template <typename Shape>
__device__ __forceinline__ void move_tiles(const PlanView& plan, Chunk chunk) {
  for_each_tile<Shape>(
      plan, chunk,
      [&]<typename Word>(const Piece& piece, std::uint32_t start, std::uint32_t stop, Word) {
        for_each_warp_start<Shape, Word>(start, stop, [&](std::uint32_t own) {
          move_words<Shape, Word>(plan, piece, own, stop);
        });
      });
}

template <std::size_t Bytes>
struct alignas(16) InlineImage {
  std::byte bytes[Bytes];
};

template <typename Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kMinBlocks)
    run_uploaded_plan(PlanView plan, Chunk chunk) {
  __builtin_assume(__isGlobal(plan.image));
  move_tiles<Shape>(plan, chunk);
}

template <typename Shape, std::size_t Bytes>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kMinBlocks)
    run_inline_plan(PlanView plan, Chunk chunk, const __grid_constant__ InlineImage<Bytes> image) {
  plan.image = image.bytes;
  move_tiles<Shape>(plan, chunk);
}

// NOLINTEND(*-avoid-c-arrays)

}  // namespace kvferry::detail::gpu
