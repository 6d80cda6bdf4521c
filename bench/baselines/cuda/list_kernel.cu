#include <cuda_runtime.h>

#include "baselines/pointer_list.hpp"
#include "runtime/cuda/check.hpp"

namespace kvferry::baselines {
namespace {

constexpr unsigned kWarpsPerBlock = 8;

template <typename Word>
__device__ void copy_words(const Fragment& fragment) {
  const auto* from = reinterpret_cast<const Word*>(fragment.from);
  auto* to = reinterpret_cast<Word*>(fragment.to);
#pragma unroll 4
  for (std::uint64_t i = threadIdx.x % 32; i < fragment.bytes / sizeof(Word); i += 32)
    to[i] = __ldg(from + i);
}

__global__ void copy_fragments(const Fragment* fragments, std::size_t count) {
  const std::size_t index = std::size_t{blockIdx.x} * kWarpsPerBlock + threadIdx.x / 32;
  if (index >= count) return;
  const Fragment fragment = fragments[index];
  if ((fragment.from | fragment.to | fragment.bytes) % sizeof(uint4) == 0) {
    copy_words<uint4>(fragment);
  } else {
    copy_words<std::uint8_t>(fragment);
  }
}

}  // namespace

void launch_list_kernel(const Fragment* fragments, std::size_t count) {
  const auto blocks = static_cast<unsigned>((count + kWarpsPerBlock - 1) / kWarpsPerBlock);
  copy_fragments<<<blocks, kWarpsPerBlock * 32>>>(fragments, count);
  gpu::check(cudaGetLastError(), "launch the pointer-list kernel");
}

}  // namespace kvferry::baselines
