// The kernel that copies segments.
#pragma once

#include <cstdint>

#include "copy/cuda/plan_kernel.cuh"
#include "copy/strip.hpp"
#include "runtime/cuda/ptx.cuh"

namespace kvferry::detail::gpu {

// NOLINTBEGIN(*-avoid-c-arrays): std::array's members are not device functions.

/// Each lane holds one strip; `ends` is the inclusive prefix sum of the strips' sizes. The warp
/// copies the strips as one concatenated run, so short strips keep as many loads in flight as long
/// ones.
template <typename Tiling, typename Word>
__device__ __forceinline__ void move_bundle(const Strip& strip, std::uint32_t ends) {
  constexpr std::uint32_t kStep = kWarpSize * sizeof(Word);
  const std::uint32_t lane = lane_id();
  const std::uint32_t total = __shfl_sync(kAllLanes, ends, kWarpSize - 1);
  const std::uint64_t source = strip.source() - (ends - strip.bytes());
  const std::uint64_t destination = strip.destination() - (ends - strip.bytes());
#pragma unroll 1
  for (std::uint32_t start = 0; start < total; start += Tiling::kLoads * kStep) {
    const std::uint32_t lane_start = start + lane * std::uint32_t{sizeof(Word)};
    // Every load is issued before the first store.
    Word words[Tiling::kLoads];
    std::uint64_t targets[Tiling::kLoads];
#pragma unroll
    for (std::uint32_t i = 0; i < Tiling::kLoads; ++i) {
      const std::uint32_t offset = lane_start + i * kStep;
      int owner = 0;
#pragma unroll
      for (int half = kWarpSize / 2; half > 0; half /= 2) {
        if (__shfl_sync(kAllLanes, ends, owner + half - 1) <= offset) owner += half;
      }
      const auto* from =
          reinterpret_cast<const Word*>(__shfl_sync(kAllLanes, source, owner) + offset);
      targets[i] = __shfl_sync(kAllLanes, destination, owner) + offset;
      words[i] = offset < total ? __ldcg(from) : Word{};
    }
#pragma unroll
    for (std::uint32_t i = 0; i < Tiling::kLoads; ++i) {
      if (lane_start + i * kStep < total) __stcg(reinterpret_cast<Word*>(targets[i]), words[i]);
    }
  }
}

template <typename Tiling>
__global__ void __launch_bounds__(Tiling::kThreads, Tiling::kMinBlocks)
    copy_strips(StripList list) {
  const std::uint32_t lane = lane_id();
  const std::uint32_t warps = gridDim.x * (Tiling::kThreads / kWarpSize);
  const std::uint32_t warp = (blockIdx.x * Tiling::kThreads + threadIdx.x) / kWarpSize;
  for (std::uint32_t first = warp * list.bundle; first < list.count; first += warps * list.bundle) {
    const bool has_strip = lane < list.bundle && first + lane < list.count;
    const Strip strip = has_strip ? list.strips[first + lane] : Strip{};
    const std::uint32_t ends = warp_scan(strip.bytes());
    // The widest word that divides every address and size.
    const std::uint32_t bits = __reduce_or_sync(
        kAllLanes, static_cast<std::uint32_t>(strip.first | strip.second) | strip.bytes() | 16U);
    with_word(bits & (~bits + 1),
              [&]<typename Word>(Word) { move_bundle<Tiling, Word>(strip, ends); });
  }
}

// NOLINTEND(*-avoid-c-arrays)

}  // namespace kvferry::detail::gpu
