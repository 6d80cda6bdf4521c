// The kernel that runs a plan between host and GPU: on few SMs, in order, and telling of each
// layer.
#pragma once

#include <cstdint>

#include "copy/cuda/plan_kernel.cuh"
#include "runtime/progress.hpp"

namespace kvferry::detail::gpu {

/// No warp waits for another: the last to pass the end of a layer tells of it.
__device__ __forceinline__ void pass_layer(Step& step, std::uint32_t warps, Signal signal) {
  __threadfence();
  __syncwarp();
  if (threadIdx.x % kWarpSize != 0 || atomicAdd(&step.arrivals, 1U) != warps - 1) return;
  __threadfence_system();
  *static_cast<volatile std::uint32_t*>(signal.word) = signal.base + step.layers_done;
  __threadfence_system();  // Or the next layer's word could overtake this one's.
}

template <typename Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kMinBlocks)
    run_steps(PlanView plan, Step* steps, std::uint32_t count, Signal signal) {
  __builtin_assume(__isGlobal(plan.image));
  const std::uint32_t warps = gridDim.x * (Shape::kThreads / kWarpSize);
  // Warps take tiles in turn, and carry their turn from one step into the next.
  std::uint32_t turn = (blockIdx.x * Shape::kThreads + threadIdx.x) / kWarpSize;
  for (Step* step = steps; step != steps + count; ++step) {
    const Piece& piece = plan.piece(step->piece);
    const std::uint32_t start = step->start;
    const std::uint32_t stop = step->stop;
    with_word(piece.word_bytes, [&]<typename Word>(Word) {
      constexpr std::uint32_t kTileBytes = Shape::kLoads * kWarpSize * sizeof(Word);
      const std::uint32_t tiles = (stop - start + kTileBytes - 1) / kTileBytes;
#pragma unroll 1
      for (; turn < tiles; turn += warps) {
        move_words<Shape, Word>(plan, piece, start + turn * kTileBytes, stop);
      }
      turn -= tiles;
    });
    if (signal.word != nullptr && step->layers_done != 0) pass_layer(*step, warps, signal);
  }
}

}  // namespace kvferry::detail::gpu
