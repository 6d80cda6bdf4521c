#include "copy/executor.hpp"

#include <algorithm>
#include <array>
#include <thread>

#include "copy/launch.hpp"
#include "support/checks.hpp"
#include "support/scenario.hpp"

namespace kvferry::test {
namespace {

using detail::Access;
using detail::Chunk;
using detail::Plan;
using detail::PlanPtr;
using JobKind = detail::Executor::JobKind;

class Executor : public OnEachDevice {
 protected:
  /// Runs all of a plan, in chunks of random sizes up to `largest` and in random order.
  void run_in_chunks(JobKind kind, Plan whole, const detail::Buffer& linear, std::int64_t largest,
                     Random& random) {
    const PlanPtr plan = std::make_shared<Plan>(std::move(whole));
    std::vector<Chunk> chunks;
    for (std::uint64_t start = 0; start < plan->linear_bytes(); start = chunks.back().stop) {
      const auto bytes = static_cast<std::uint64_t>(16 * random.between(1, largest / 16));
      chunks.push_back({.start = start, .stop = std::min(plan->linear_bytes(), start + bytes)});
    }
    random.shuffle(chunks);
    std::vector<detail::Executor::Result> results;
    for (std::size_t started = 0; results.size() < chunks.size(); executor_.collect(results)) {
      if (started == chunks.size() || started - results.size() == kDepth) {
        std::this_thread::yield();
        continue;
      }
      const Chunk chunk = chunks[started++];
      executor_.start({.kind = kind,
                       .plan = plan,
                       .chunk = chunk,
                       .device = device(),
                       .linear = linear.data() + chunk.start,
                       .linear_memory = linear.memory().kind});
    }
    for (const auto& result : results) EXPECT_TRUE(no_error(result.error));
  }

  /// Gathers each source's share and scatters it, with different chunk boundaries for the two.
  void stage(std::span<const Span> sources, const Span& target, Random& random,
             std::optional<detail::Memory> memory = {}) {
    const std::vector<detail::SpanPtr> from = Access::data(sources);
    const detail::SpanData& to = *Access::data(target);
    const std::vector<detail::Share> shares = detail::elect(from, to);
    for (std::size_t i = 0; i < from.size(); ++i) {
      if (shares[i].bytes == 0) continue;
      EXPECT_EQ(detail::require_within_span(shares[i].boxes, *from[i]), shares[i].bytes);
      Plan gather = Plan::gather(*from[i], shares[i].boxes);
      Plan scatter = Plan::scatter(*from[i], shares[i].boxes, to);
      ASSERT_EQ(gather.linear_bytes(), scatter.linear_bytes());
      const detail::Buffer linear(memory.value_or(detail::Memory::of(device())),
                                  gather.linear_bytes());
      const std::int64_t largest =
          16 + static_cast<std::int64_t>(linear.size()) / random.among({1, 3, 12});
      run_in_chunks(JobKind::gather, std::move(gather), linear, largest, random);
      run_in_chunks(JobKind::scatter, std::move(scatter), linear, largest, random);
    }
  }

  static constexpr std::size_t kDepth = 4;

  detail::ContextPool contexts_;
  detail::Doorbell doorbell_;

 private:
  detail::Executor executor_{contexts_, doorbell_, kDepth};
};

TEST_P(Executor, RandomLayoutsInRandomChunksMatchTheOracle) {
  for (std::uint64_t seed = 10000; seed < 10000 + rounds(400); ++seed) {
    Random random(seed);
    const Scenario scenario = random_scenario(seed, device(), device());
    stage(scenario.sources, scenario.target, random);
    ASSERT_EQ(scenario.destination.difference(), "") << "seed " << seed;
  }
}

TEST_P(Executor, ChunksShareAPlanTooLargeForALaunch) {
  const Request request{.tokens = range(0, 9000)};
  RankShape shape{.planes = {{.axes = "block head dim", .rows = 1}}, .tokens = 9000};
  static_assert(9000 * sizeof(std::uint32_t) > detail::gpu::kMaxInlineImageBytes);
  Rank source(shape, device());
  shape.seed = 1;
  Rank destination(shape, device());
  Random random(1);
  stage(std::array{source.hold(request)}, destination.expect(request), random);
  EXPECT_EQ(destination.difference(), "");
}

// On a GPU, the chunks are then too small for a bounce slot, fit one, or are too large.
TEST_P(Executor, ChunksOfManySizesPassThroughHostMemory) {
  using Kind = detail::Memory::Kind;
  const detail::Memory host{.kind = device().is_gpu() ? Kind::pinned : Kind::host};
  const Request request{.tokens = range(0, 512)};
  RankShape shape{.planes = {{.dtype = {.name = "void", .bytes = 512}}}, .tokens = 512};
  Rank source(shape, device());
  for (std::uint64_t seed = 1; seed <= 6; ++seed) {
    shape.seed = seed;
    Rank destination(shape, device());
    Random random(seed);
    const Span target = destination.expect(request);
    ASSERT_GT(target.bytes(), 2 * detail::BounceSlots::kSlotBytes);
    stage(std::array{source.hold(request)}, target, random, host);
    EXPECT_EQ(destination.difference(), "") << "seed " << seed;
  }
}

TEST_P(Executor, ShutdownDrainsTheWorkInFlight) {
  const Request request{.tokens = range(0, 512)};
  RankShape shape{.planes = {{.dtype = {.name = "void", .bytes = 128}}}, .tokens = 512};
  Rank source(shape, device());
  shape.seed = 1;
  Rank destination(shape, device());
  const std::array from = {Access::data(source.hold(request))};
  const detail::SpanPtr to = Access::data(destination.expect(request));
  const PlanPtr plan = std::make_shared<Plan>(Plan::copy(from, detail::elect(from, *to), *to));
  {
    detail::Executor leaving(contexts_, doorbell_, kDepth);
    constexpr std::uint64_t kChunkBytes = 512U << 10U;
    for (std::uint64_t i = 0; i < plan->chunk_count(kChunkBytes); ++i) {
      leaving.start({.plan = plan, .chunk = plan->chunk(i, kChunkBytes), .device = device()});
    }
  }
  EXPECT_EQ(destination.difference(), "");
}

INSTANTIATE_TEST_SUITE_P(On, Executor, each_device(), device_name);

TEST(BounceSlots, LendsEachSlotOnceAtATime) {
  using Slots = detail::BounceSlots;
  Slots slots{detail::Memory{}};
  std::vector<Slots::Slot> taken;
  while (Slots::Slot slot = slots.take()) taken.push_back(std::move(slot));
  ASSERT_EQ(taken.size(), Slots::kSlots);
  std::ranges::sort(taken);
  for (std::size_t i = 1; i < taken.size(); ++i)
    EXPECT_EQ(taken[i].get(), taken[i - 1].get() + Slots::kSlotBytes);
  const std::byte* returned = taken.back().get();
  taken.pop_back();
  EXPECT_EQ(slots.take().get(), returned);
}

}  // namespace
}  // namespace kvferry::test
