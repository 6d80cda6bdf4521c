// The kernel that runs a plan between host and GPU. It uses few SMs, runs the steps in order, and
// signals each completed layer.
#pragma once

#include <cstdint>
#include <cuda/atomic>

#include "copy/cuda/plan_kernel.cuh"
#include "runtime/progress.hpp"

namespace kvferry::detail::gpu {

/// Counts this warp as past the end of a layer. No warp waits: the last to arrive signals the
/// layer.
__device__ __forceinline__ void arrive_at_layer_end(PlanStep& step, std::uint32_t warps,
                                                    LayerSignal signal) {
  __syncwarp();
  if (lane_id() != 0) return;
  // Release only: an acquire would evict the plan from the SM's cache.
  const cuda::atomic_ref<std::uint32_t, cuda::thread_scope_device> arrivals(step.arrivals);
  if (arrivals.fetch_add(1, cuda::memory_order_release) != warps - 1) return;
  __threadfence_system();
  *static_cast<volatile std::uint32_t*>(signal.word) = signal.base + step.layers_done;
  __threadfence_system();  // Keeps the next layer's signal from overtaking this one.
}

/// Warps claim tiles from `tile_counter`, which counts through all steps. With a fixed assignment,
/// the warps that get the most bus bandwidth would run ahead, and each layer would wait for the
/// rest.
template <typename Tiling>
__global__ void __launch_bounds__(Tiling::kThreads, Tiling::kMinBlocks)
    run_steps(PlanView plan, PlanStep* steps, std::uint32_t count, std::uint32_t* tile_counter,
              LayerSignal signal) {
  __builtin_assume(__isGlobal(plan.image));
  const std::uint32_t warps = gridDim.x * (Tiling::kThreads / kWarpSize);
  std::uint32_t tile = (blockIdx.x * Tiling::kThreads + threadIdx.x) / kWarpSize;
  std::uint32_t first = 0;  // The step's first tile. `tile` and `first` may wrap around together.
  for (PlanStep* step = steps; step != steps + count; ++step) {
    const Piece& piece = plan.piece(step->piece);
    const std::uint32_t start = step->start;
    const std::uint32_t stop = step->stop;
    with_word(piece.word_bytes, [&]<typename Word>(Word) {
      constexpr std::uint32_t kTileBytes = Tiling::kLoads * kWarpSize * sizeof(Word);
      const std::uint32_t tiles = (stop - start + kTileBytes - 1) / kTileBytes;
#pragma unroll 1
      while (tile - first < tiles) {
        const std::uint32_t next = lane_id() == 0 ? atomicAdd(tile_counter, 1U) : 0;
        move_words<Tiling, Word>(plan, piece, start + (tile - first) * kTileBytes, stop);
        tile = warps + __shfl_sync(kAllLanes, next, 0);
      }
      first += tiles;
    });
    if (signal.word != nullptr && step->layers_done != 0) arrive_at_layer_end(*step, warps, signal);
  }
}

}  // namespace kvferry::detail::gpu
