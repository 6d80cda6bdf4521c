// Times every top-k route on every shape, in microseconds, for tuning the router on a new GPU.
#include <algorithm>
#include <cstdio>
#include <exception>
#include <functional>
#include <string>
#include <vector>

#include "baselines/read_floor.hpp"
#include "runtime/buffer.hpp"
#include "runtime/cuda/check.hpp"
#include "runtime/gpu.hpp"
#include "topk/launch.hpp"

namespace {

using namespace kvferry;
using namespace kvferry::detail;
using namespace kvferry::detail::topk;
using gpu::check;

constexpr std::size_t kInputBytes = std::size_t{2} << 30U;
constexpr std::size_t kFlushBytes = 256U << 20U;

__global__ void fill_normal(float* scores) {
  const std::uint64_t index = std::uint64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  std::uint64_t bits = (index + 1) * 0x9E3779B97F4A7C15ULL;
  bits = (bits ^ (bits >> 30U)) * 0xBF58476D1CE4E5B9ULL;
  bits = (bits ^ (bits >> 27U)) * 0x94D049BB133111EBULL;
  scores[index] = normcdfinvf((static_cast<float>(bits >> 41U) + 0.5F) * 0x1p-23F);
}

class Timer {
 public:
  Timer() {
    fill_normal<<<kInputBytes / sizeof(float) / 256, 256>>>(
        reinterpret_cast<float*>(input_.data()));
    gpu::synchronize(Stream{});
  }

  /// The time of one call, from a graph of up to 32 calls, each on its own input. The L2 cache is
  /// flushed before each replay.
  double microseconds(ProblemShape shape,
                      const std::function<void(const Problem&, Stream)>& call) const {
    const std::size_t bytes = sizeof(float) * shape.rows * shape.width;
    const std::size_t calls = std::min<std::size_t>(32, kInputBytes / bytes);
    cudaStream_t stream = gpu::native(stream_);
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), "capture");
    for (std::size_t i = 0; i < calls; ++i) {
      const Scores scores{
          .data = input_.data() + i * bytes, .rows = shape.rows, .width = shape.width};
      call(Problem::of(scores, shape.k, reinterpret_cast<std::int32_t*>(out_.data()), {}), stream_);
    }
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t replay = nullptr;
    check(cudaStreamEndCapture(stream, &graph), "capture");
    check(cudaGraphInstantiate(&replay, graph), "make a graph");
    std::vector<double> times;
    for (int round = 0; round < 5; ++round) {
      baselines::read_floor(flush_.data(), kFlushBytes, stream_);
      gpu::record(start_, stream_);
      check(cudaGraphLaunch(replay, stream), "replay");
      gpu::record(stop_, stream_);
      gpu::synchronize(stop_);
      times.push_back(gpu::seconds_between(start_, stop_) * 1e6 / static_cast<double>(calls));
    }
    cudaGraphExecDestroy(replay);
    cudaGraphDestroy(graph);
    std::ranges::sort(times);
    return times[times.size() / 2];
  }

 private:
  Buffer input_{Memory::of(Device::gpu()), kInputBytes};
  Buffer flush_{input_.memory(), kFlushBytes};
  Buffer out_{input_.memory(), kFlushBytes};
  Stream stream_ = gpu::create_stream();
  gpu::Event start_ = gpu::create_event(true);
  gpu::Event stop_ = gpu::create_event(true);
};

void sweep(const Timer& timer, ProblemShape shape, const GpuCaps& caps) {
  std::printf("%ux%u k%u chosen %s:", shape.rows, shape.width, shape.k,
              concat(choose_route(shape, caps)).c_str());
  for (KernelRoute route : possible_routes(shape, caps)) {
    const std::uint32_t capacity = kScoresPerThread * route.threads;
    const bool idle = route.kind != KernelRoute::Kind::registers && shape.width <= capacity;
    const bool crowded = route.cluster > 1 && shape.rows * route.cluster > 4 * caps.sm_count;
    if (idle || crowded) continue;
    route.overlap = caps.overlaps;
    const auto call = [&](const Problem& problem, Stream stream) {
      launch(route, problem, stream);
    };
    std::printf(" | %s %.1f", concat(route).c_str(), timer.microseconds(shape, call));
  }
  std::printf("\n");
}

}  // namespace

int main() {
  try {
    const gpu::DeviceScope scope(0);
    const Timer timer;
    std::printf("%s\n", gpu::properties(0).name.c_str());
    for (const std::uint32_t rows : {1U, 2U, 4U, 8U, 16U, 24U, 32U, 64U, 128U, 256U, 1024U}) {
      for (const std::uint32_t width : {4096U, 16384U, 32768U, 65536U, 131072U, 262144U}) {
        for (const std::uint32_t k : {512U, 2048U}) {
          sweep(timer, {.rows = rows, .width = width, .k = k}, gpu_caps(0));
        }
      }
    }
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
