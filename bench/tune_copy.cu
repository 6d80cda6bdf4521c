// Times the plan kernel in several shapes and grids, as a ratio to cudaMemcpyAsync's speed.
#include <algorithm>
#include <cstdio>
#include <cstring>
#include <exception>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "copy/cuda/plan_kernel.cuh"
#include "layout/plan.hpp"
#include "runtime/buffer.hpp"
#include "runtime/cuda/check.hpp"
#include "runtime/gpu.hpp"

namespace {

using namespace kvferry;
using namespace kvferry::detail;

constexpr std::int64_t kTokens = 8192;
constexpr std::size_t kImageBytes = 10240;

struct RankLayout {
  std::int64_t heads;
  std::int64_t head_bytes;
  std::int64_t block;
  bool head_major;
};

struct Case {
  std::string name;
  std::int64_t arrays;
  RankLayout source;
  RankLayout destination;
};

struct Prepared {
  Plan plan;
  Buffer image;
  double plain_seconds;
};

SpanPtr make_rank(const Buffer& pool, const RankLayout& rank, std::int64_t arrays,
                  std::int64_t total_heads, unsigned seed) {
  const std::int64_t blocks = kTokens / rank.block * 5 / 4;
  Plane plane{.name = "kv",
              .axes = rank.head_major ? "block head token dim" : "block token head dim",
              .heads = Heads{.start = 0, .stop = rank.heads, .total = total_heads}};
  for (int layer = 0; layer < arrays; ++layer) {
    plane.layers[layer] = {
        .data = pool.data() + layer * blocks * rank.block * rank.heads * rank.head_bytes,
        .dtype = {.name = "uint8", .bytes = 1},
        .shape = {blocks, rank.head_major ? rank.heads : rank.block,
                  rank.head_major ? rank.block : rank.heads, rank.head_bytes},
        .device = Device::gpu()};
  }
  std::vector<std::int64_t> table(static_cast<std::size_t>(blocks));
  std::iota(table.begin(), table.end(), 0);
  std::shuffle(table.begin(), table.end(), std::mt19937(seed));
  return make_span(make_cache({plane}, {}), table, {.start = 0, .stop = kTokens}, {});
}

template <typename Enqueue>
double median_seconds(const Enqueue& enqueue) {
  constexpr int kCalls = 4;
  static const gpu::Event start = gpu::create_event(true);
  static const gpu::Event stop = gpu::create_event(true);
  std::vector<double> times;
  for (int round = 0; round < 5; ++round) {
    enqueue();
    gpu::record(start, {});
    for (int call = 0; call < kCalls; ++call) enqueue();
    gpu::record(stop, {});
    gpu::synchronize(stop);
    times.push_back(gpu::seconds_between(start, stop) / kCalls);
  }
  gpu::check(cudaGetLastError(), "launch");
  std::ranges::sort(times);
  return times[times.size() / 2];
}

template <typename Tiling>
void sweep(const std::vector<Prepared>& cases) {
  const auto sm_count = static_cast<std::uint64_t>(gpu::properties(0).sm_count);
  for (const bool uploaded : {false, true}) {
    for (const std::uint64_t per_sm : {std::uint64_t{Tiling::kMinBlocks}, std::uint64_t{1024}}) {
      std::printf("%4u x%u min %2u %4lu/SM %-8s", Tiling::kThreads, Tiling::kLoads,
                  Tiling::kMinBlocks, per_sm, uploaded ? "uploaded" : "inline");
      for (const Prepared& each : cases) {
        const Chunk whole = each.plan.whole();
        const auto blocks =
            static_cast<unsigned>(std::min(whole.size() / Tiling::kBytes + 1, sm_count * per_sm));
        gpu::InlineImage<kImageBytes> image{};
        std::memcpy(image.bytes, each.plan.image().data(), each.plan.image().size());
        PlanView view = each.plan.view();
        view.image = each.image.data();
        const double time = median_seconds([&] {
          if (uploaded) {
            gpu::run_uploaded_plan<Tiling><<<blocks, Tiling::kThreads>>>(view, whole);
          } else {
            gpu::run_inline_plan<Tiling><<<blocks, Tiling::kThreads>>>(view, whole, image);
          }
        });
        std::printf(" %10.3f", each.plain_seconds / time);
      }
      std::printf("\n");
    }
  }
}

void run() {
  const Memory memory = Memory::of(Device::gpu());
  const Buffer from(memory, std::size_t{2} << 30U);
  const Buffer to(memory, std::size_t{2} << 30U);
  std::vector<std::uint32_t> noise(std::size_t{1} << 22U);
  std::ranges::generate(noise, std::mt19937(1));
  for (std::size_t at = 0; at < from.size(); at += 4 * noise.size()) {
    gpu::copy_async(from.data() + at, noise.data(), 4 * noise.size(), {});
  }
  // NOLINTBEGIN(modernize-use-designated-initializers): a table.
  const std::vector<Case> cases{{"m3 nhd", 120, {4, 256, 128, false}, {2, 256, 128, false}},
                                {"m3 hnd", 120, {4, 256, 128, false}, {2, 256, 128, true}},
                                {"llama", 160, {2, 256, 16, false}, {1, 256, 16, false}},
                                {"1152 B", 61, {1, 1152, 64, false}, {1, 1152, 64, false}},
                                {"656 B", 61, {1, 656, 64, false}, {1, 656, 64, false}}};
  // NOLINTEND(modernize-use-designated-initializers)
  std::vector<Prepared> prepared;
  std::printf("%-31s", gpu::properties(0).name.c_str());
  for (const Case& each : cases) {
    const std::vector<SpanPtr> sources{
        make_rank(from, each.source, each.arrays, each.source.heads, 1)};
    const SpanPtr destination = make_rank(to, each.destination, each.arrays, each.source.heads, 2);
    Plan plan = Plan::copy(sources, elect(sources, *destination), *destination);
    require(plan.image().size() <= kImageBytes, "the plan is too large");
    Buffer image(memory, kImageBytes);
    gpu::copy_async(image.data(), plan.image().data(), plan.image().size(), {});
    const double plain =
        median_seconds([&] { gpu::copy_async(to.data(), from.data(), destination->bytes, {}); });
    prepared.push_back(
        {.plan = std::move(plan), .image = std::move(image), .plain_seconds = plain});
    std::printf(" %10s", each.name.c_str());
  }
  std::printf("\n");
  sweep<gpu::TileShape<256, 4, 4>>(prepared);
  sweep<gpu::TileShape<256, 8, 3>>(prepared);
  sweep<gpu::TileShape<128, 8, 6>>(prepared);
  sweep<gpu::TileShape<512, 2, 3>>(prepared);
  sweep<gpu::TileShape<512, 4, 2>>(prepared);
  sweep<gpu::TileShape<128, 4, 8>>(prepared);
}

}  // namespace

int main() {
  try {
    run();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
