// The kernel that runs a plan between host and GPU: on few SMs, in order, and telling of each
// layer.
#pragma once

#include <cstdint>
#include <cuda/atomic>

#include "copy/cuda/plan_kernel.cuh"
#include "runtime/progress.hpp"

namespace kvferry::detail::gpu {

/// No warp waits for another: the last to pass the end of a layer tells of it.
__device__ __forceinline__ void arrive_at_layer_end(Step& step, std::uint32_t warps,
                                                    LayerSignal signal) {
  __syncwarp();
  if (lane_id() != 0) return;
  // Only a release, since an acquire would empty the SM's cache of the plan.
  const cuda::atomic_ref<std::uint32_t, cuda::thread_scope_device> arrivals(step.arrivals);
  if (arrivals.fetch_add(1, cuda::memory_order_release) != warps - 1) return;
  __threadfence_system();
  *static_cast<volatile std::uint32_t*>(signal.word) = signal.base + step.layers_done;
  __threadfence_system();  // Or the next layer's word could overtake this one's.
}

/// Warps draw tiles from `tile_counter`, which counts through all steps. With fixed shares, the
/// warps that the link serves best would run ahead, and each layer would wait for the others.
template <typename Tiling>
__global__ void __launch_bounds__(Tiling::kThreads, Tiling::kMinBlocks)
    run_steps(PlanView plan, Step* steps, std::uint32_t count, std::uint32_t* tile_counter,
              LayerSignal signal) {
  __builtin_assume(__isGlobal(plan.image));
  const std::uint32_t warps = gridDim.x * (Tiling::kThreads / kWarpSize);
  std::uint32_t tile = (blockIdx.x * Tiling::kThreads + threadIdx.x) / kWarpSize;
  std::uint32_t first = 0;  // Of the step. These may wrap around together.
  for (Step* step = steps; step != steps + count; ++step) {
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
