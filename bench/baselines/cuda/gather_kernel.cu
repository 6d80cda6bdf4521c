#include <cuda_runtime.h>

#include "baselines/host_fragments.hpp"
#include "runtime/cuda/check.hpp"
#include "runtime/divider.hpp"
#include "runtime/gpu.hpp"

namespace kvferry::baselines {
namespace {

constexpr unsigned kMaxThreads = 1024;
constexpr unsigned kLoads = 4;

__global__ void __launch_bounds__(kMaxThreads)
    gather(void* const* from, void* const* to, unsigned words, Divider fragment_words) {
  for (unsigned start = blockIdx.x * blockDim.x * kLoads + threadIdx.x; start < words;
       start += gridDim.x * blockDim.x * kLoads) {
    // NOLINTNEXTLINE(*-avoid-c-arrays): std::array's members are not device functions.
    uint4 loaded[kLoads];
#pragma unroll
    for (unsigned i = 0; i < kLoads; ++i) {
      unsigned word = min(start + i * blockDim.x, words - 1);
      const unsigned fragment = fragment_words.split(word);
      loaded[i] = static_cast<const uint4*>(from[fragment])[word];
    }
#pragma unroll
    for (unsigned i = 0; i < kLoads; ++i) {
      unsigned word = start + i * blockDim.x;
      if (word >= words) break;
      const unsigned fragment = fragment_words.split(word);
      static_cast<uint4*>(to[fragment])[word] = loaded[i];
    }
  }
}

}  // namespace

void launch_gather_kernel(void* const* from, void* const* to, std::size_t count, std::size_t bytes,
                          unsigned threads, Stream stream) {
  const std::size_t fragment_words = bytes / sizeof(uint4);
  const auto blocks = static_cast<unsigned>(gpu::properties(0).sm_count);
  gather<<<blocks, threads, 0, gpu::native(stream)>>>(
      from, to, static_cast<unsigned>(count * fragment_words),
      Divider::by(static_cast<std::int64_t>(fragment_words)));
  gpu::check(cudaGetLastError(), "launch the gather kernel");
}

}  // namespace kvferry::baselines
