// The kernel that runs a plan between host and GPU. It uses few SMs, runs the steps in order, and
// signals each completed layer.
#pragma once

#include <cstdint>
#include <cuda/atomic>

#include "copy/cuda/plan_kernel.cuh"
#include "copy/step_list.hpp"

namespace kvferry::detail::gpu {

__device__ __forceinline__ std::uint32_t warps_in_grid() {
  return gridDim.x * (blockDim.x / kWarpSize);
}

/// Warps claim tiles from one counter, which counts through all steps. With a fixed assignment, the
/// warps that get the most bus bandwidth would run ahead, and each layer would wait for the rest.
class TileClaims {
 public:
  __device__ __forceinline__ explicit TileClaims(std::uint32_t* counter)
      : counter_(counter), tile_((blockIdx.x * blockDim.x + threadIdx.x) / kWarpSize) {}

  /// Calls `visit(number)` for each of the next step's `tiles` that this warp claims.
  template <typename Visit>
  __device__ __forceinline__ void for_each(std::uint32_t tiles, const Visit& visit) {
#pragma unroll 1
    while (tile_ - first_ < tiles) {
      const std::uint32_t next = lane_id() == 0 ? atomicAdd(counter_, 1U) : 0;
      visit(tile_ - first_);
      tile_ = warps_in_grid() + __shfl_sync(kAllLanes, next, 0);
    }
    first_ += tiles;
  }

 private:
  std::uint32_t* counter_;
  std::uint32_t tile_;
  std::uint32_t first_ = 0;  ///< The step's first tile. It may wrap around together with `tile_`.
};

/// Counts this warp as past the end of a layer. No warp waits: the last to arrive signals the
/// layer.
__device__ __forceinline__ void arrive_at_layer_end(PlanStep& step, LayerSignal signal) {
  __syncwarp();
  if (lane_id() != 0) return;
  // Release only: an acquire would evict the plan from the SM's cache.
  const cuda::atomic_ref<std::uint32_t, cuda::thread_scope_device> arrivals(step.arrivals);
  if (arrivals.fetch_add(1, cuda::memory_order_release) != warps_in_grid() - 1) return;
  __threadfence_system();
  *static_cast<volatile std::uint32_t*>(signal.word) = signal.base + step.layers_done;
  __threadfence_system();  // Keeps the next layer's signal from overtaking this one.
}

/// Calls `run(step, claims)` for each step, and signals the layers.
template <typename Run>
__device__ __forceinline__ void for_each_step(StepList list, const Run& run) {
  TileClaims claims(list.tile_counter);
  for (PlanStep* step = list.steps; step != list.steps + list.count; ++step) {
    run(*step, claims);
    if (list.signal.word != nullptr && step->layers_done != 0)
      arrive_at_layer_end(*step, list.signal);
  }
}

template <typename Tiling>
__device__ __forceinline__ void copy_step(const PlanView& plan, const PlanStep& step,
                                          TileClaims& claims) {
  const Piece& piece = plan.piece(step.piece);
  const std::uint32_t start = step.start;
  const std::uint32_t stop = step.stop;
  with_word(piece.word_bytes, [&]<typename Word>(Word) {
    constexpr std::uint32_t kTileBytes = Tiling::kLoads * kWarpSize * sizeof(Word);
    claims.for_each((stop - start + kTileBytes - 1) / kTileBytes, [&](std::uint32_t number) {
      move_words<Tiling, Word>(plan, piece, start + number * kTileBytes, stop);
    });
  });
}

template <typename Tiling>
__global__ void __launch_bounds__(Tiling::kThreads, Tiling::kMinBlocks)
    run_steps(PlanView plan, StepList steps) {
  __builtin_assume(__isGlobal(plan.image));
  for_each_step(steps, [&](const PlanStep& step, TileClaims& claims) {
    copy_step<Tiling>(plan, step, claims);
  });
}

}  // namespace kvferry::detail::gpu
