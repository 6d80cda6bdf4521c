#include "baselines/read_floor.hpp"

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>

#include "runtime/cuda/check.hpp"
#include "topk/launch.hpp"

namespace kvferry::baselines {
namespace {

constexpr unsigned kThreads = 256;
constexpr unsigned kLoads = 4;
constexpr std::size_t kTileWords = std::size_t{kThreads} * kLoads;
constexpr std::size_t kResidentBlocksPerSm = 6;

// A volatile store that might happen keeps the compiler from removing the loads.
__device__ volatile std::uint32_t sink;

template <bool Streaming>
__global__ void read_all(const uint4* words, std::size_t count) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
  std::uint32_t mixed = 0;
  for (std::size_t tile = blockIdx.x * kTileWords; tile < count; tile += gridDim.x * kTileWords) {
#pragma unroll
    for (std::size_t i = 0; i < kLoads; ++i) {
      const std::size_t at = tile + i * kThreads + threadIdx.x;
      uint4 word{};
      if (at < count) word = Streaming ? __ldcs(words + at) : __ldg(words + at);
      mixed ^= word.x ^ word.y ^ word.z ^ word.w;
    }
  }
  if (mixed == 0x7FC12345U) sink = mixed;
}

}  // namespace

void read_floor(const void* data, std::size_t bytes, Stream stream, ReadStyle style) {
  const detail::topk::GpuCaps caps = detail::topk::gpu_caps(0);
  const std::size_t count = bytes / sizeof(uint4);
  std::size_t blocks = (count + kTileWords - 1) / kTileWords;
  if (style.resident) blocks = std::min(blocks, kResidentBlocksPerSm * caps.sm_count);
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = static_cast<unsigned>(blocks),
                                  .blockDim = kThreads,
                                  .dynamicSmemBytes = 0,
                                  .stream = detail::gpu::native(stream),
                                  .attrs = &overlap,
                                  .numAttrs = style.overlap && caps.overlaps ? 1U : 0U};
  detail::gpu::check(cudaLaunchKernelEx(&config, style.streaming ? read_all<true> : read_all<false>,
                                        static_cast<const uint4*>(data), count),
                     "launch the floor's kernel");
}

}  // namespace kvferry::baselines
