// The kernels that pack and unpack. Each warp has a SharedTile in dynamic shared memory, and a
// block fills an SM.
#pragma once

#include <cstdint>

#include "copy/cuda/packed_copy.cuh"
#include "copy/cuda/step_kernel.cuh"

namespace kvferry::detail::gpu {

__device__ __forceinline__ SharedTile& own_tile() {
  extern __shared__ uint4 shared_tiles[];  // NOLINT(*-avoid-c-arrays)
  return reinterpret_cast<SharedTile*>(shared_tiles)[warp_id()];
}

/// Like `run_steps`, for a plan some of whose pieces are packed.
template <typename Tiling, packing::Direction kDirection>
__global__ void __launch_bounds__(Tiling::kThreads, Tiling::kMinBlocks)
    run_packed_steps(PlanView plan, StepList steps, const packing::PackedPiece* pieces,
                     std::uint32_t* spilled) {
  __builtin_assume(__isGlobal(plan.image));
  __builtin_assume(__isGlobal(pieces));
  for_each_step(steps, [&](const PlanStep& step, TileClaims& claims) {
    const packing::PackedPiece& piece = pieces[step.piece];
    if (!piece.is_packed()) {
      copy_step<Tiling>(plan, step, claims);
      return;
    }
    claims.for_each(piece.tiles_per_layer(), [&](std::uint32_t number) {
      move_page_tile<kDirection>(plan, piece, step.layer, number, spilled, own_tile());
    });
  });
}

/// Gathers a chunk into packed tiles, or scatters it from them. `first` is the chunk's first tile.
template <typename Tiling, packing::Direction kDirection>
__global__ void __launch_bounds__(Tiling::kThreads, Tiling::kMinBlocks)
    run_packed_chunk(PlanView plan, Chunk chunk, packing::TileRef first, std::uint32_t* spilled) {
  __builtin_assume(__isGlobal(plan.image));
  const std::uint32_t warps = blockDim.x / kWarpSize;
  const std::uint32_t tiles = first.layout.tiles;
#pragma unroll 1
  for (std::uint32_t index = blockIdx.x * warps + warp_id(); index < tiles;
       index += gridDim.x * warps) {
    first.index = index;
    move_chunk_tile<kDirection>(plan, chunk, first, spilled, own_tile());
  }
}

}  // namespace kvferry::detail::gpu
