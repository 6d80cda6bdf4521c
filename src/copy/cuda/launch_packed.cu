// Implements the part of copy/launch.hpp that packs.
#include <algorithm>

#include "copy/cuda/packed_kernels.cuh"
#include "copy/launch.hpp"
#include "runtime/cuda/check.hpp"
#include "runtime/gpu.hpp"

namespace kvferry::detail::gpu {
namespace {

using packing::Direction;
using PackedTileShape = TileShape<1024, 4, 1>;

/// Fewer than a block can have on a GPU with little shared memory.
unsigned warps_per_block(int device) {
  return std::min<unsigned>(PackedTileShape::kThreads / kWarpSize,
                            properties(device).shared_bytes_per_block / sizeof(SharedTile));
}

template <typename Kernel>
void allow_shared_tiles(Kernel* kernel, int device) {
  const auto bytes = static_cast<int>(warps_per_block(device) * sizeof(SharedTile));
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "load the packing kernel");
}

template <typename Kernel, typename... Arguments>
void launch(Kernel* kernel, unsigned sms, int device, Stream stream, Arguments... arguments) {
  allow_shared_tiles(kernel, device);
  const unsigned warps = warps_per_block(device);
  kernel<<<sms, warps * kWarpSize, warps * sizeof(SharedTile), native(stream)>>>(arguments...);
  check(cudaGetLastError(), "launch the packing kernel");
}

auto* steps_kernel(Direction direction) {
  return direction == Direction::pack ? run_packed_steps<PackedTileShape, Direction::pack>
                                      : run_packed_steps<PackedTileShape, Direction::unpack>;
}

auto* chunk_kernel(Direction direction) {
  return direction == Direction::pack ? run_packed_chunk<PackedTileShape, Direction::pack>
                                      : run_packed_chunk<PackedTileShape, Direction::unpack>;
}

}  // namespace

void load_packing_kernels(int device) {
  for (const Direction direction : {Direction::pack, Direction::unpack}) {
    allow_shared_tiles(steps_kernel(direction), device);
    allow_shared_tiles(chunk_kernel(direction), device);
  }
}

void launch_packed_steps(PlanView plan, StepList steps, Direction direction,
                         const packing::PackedPiece* pieces, std::uint32_t* spilled, unsigned sms,
                         int device, Stream stream) {
  launch(steps_kernel(direction), sms, device, stream, plan, steps, pieces, spilled);
}

void launch_packed_chunk(PlanView plan, Chunk chunk, Direction direction, packing::TileRef first,
                         std::uint32_t* spilled, unsigned sms, int device, Stream stream) {
  const unsigned needed = (first.layout.tiles - 1) / warps_per_block(device) + 1;
  launch(chunk_kernel(direction), std::min(sms, needed), device, stream, plan, chunk, first,
         spilled);
}

}  // namespace kvferry::detail::gpu
