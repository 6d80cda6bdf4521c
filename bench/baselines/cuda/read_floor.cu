#include "baselines/read_floor.hpp"

#include <cuda_runtime.h>

#include <cstdint>

#include "runtime/cuda/check.hpp"

namespace kvferry::baselines {
namespace {

constexpr unsigned kThreads = 256;
constexpr unsigned kLoads = 4;

// A volatile store that might happen keeps the compiler from removing the loads.
__device__ volatile std::uint32_t sink;

__global__ void read_all(const uint4* words, std::size_t count) {
  std::uint32_t mixed = 0;
#pragma unroll
  for (unsigned i = 0; i < kLoads; ++i) {
    const std::size_t at = (std::size_t{blockIdx.x} * kLoads + i) * kThreads + threadIdx.x;
    const uint4 word = at < count ? __ldg(words + at) : uint4{};
    mixed ^= word.x ^ word.y ^ word.z ^ word.w;
  }
  if (mixed == 0x7FC12345U) sink = mixed;
}

}  // namespace

void read_floor(const void* data, std::size_t bytes, Stream stream) {
  const std::size_t count = bytes / sizeof(uint4);
  const auto blocks =
      static_cast<unsigned>((count + std::size_t{kThreads} * kLoads - 1) / kThreads / kLoads);
  read_all<<<blocks, kThreads, 0, detail::gpu::native(stream)>>>(static_cast<const uint4*>(data),
                                                                 count);
  detail::gpu::check(cudaGetLastError(), "launch the floor's kernel");
}

}  // namespace kvferry::baselines
