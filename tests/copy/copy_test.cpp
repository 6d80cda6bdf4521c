#include "kvferry/copy.hpp"

#include <array>
#include <deque>
#include <thread>

#include "copy/launch.hpp"
#include "kvferry/plan.hpp"
#include "runtime/context_pool.hpp"
#include "support/checks.hpp"
#include "support/scenario.hpp"

namespace kvferry::test {
namespace {

constexpr Range kTokens = range(0, 61);

/// Copies a request from ranks of the given shapes to another, and checks all memory.
Stats check_copy(const std::vector<RankShape>& from, RankShape to, Range tokens, Device origin,
                 Device target) {
  std::deque<Rank> ranks;
  std::vector<Span> sources;
  for (RankShape shape : from) {
    shape.seed = ranks.size() + 1;
    sources.push_back(ranks.emplace_back(shape, origin).hold({.tokens = tokens}));
  }
  Rank destination(std::move(to), target);
  Stats stats = copy(sources, destination.expect({.tokens = tokens}));
  EXPECT_EQ(destination.difference(), "");
  EXPECT_EQ(stats.bytes, destination.cell_bytes());
  for (const Rank& source : ranks) EXPECT_EQ(source.difference(), "");
  return stats;
}

void check_random_copies(std::uint64_t count, Device from, Device to) {
  for (std::uint64_t seed = 0; seed < count; ++seed) {
    const Scenario scenario = random_scenario(seed, from, to);
    const Stats stats = copy(scenario.sources, scenario.target);
    ASSERT_EQ(scenario.destination.difference(), "") << "seed " << seed;
    ASSERT_EQ(stats.bytes, scenario.destination.cell_bytes()) << "seed " << seed;
  }
}

/// 18 MB: many tasks for the pool, stores that bypass the cache, and two passes of a bounce buffer.
RankShape large_rank(const std::string& axes) {
  return {.planes = {{.axes = axes,
                      .dtype = {.name = "void64", .bytes = 64},
                      .rows = 128,
                      .dims = {4},
                      .heads = heads(0, 4, 4)}},
          .tokens = 9000};
}

class Copy : public OnEachDevice {
 protected:
  static Stats check(const std::vector<RankShape>& from, RankShape to, Range tokens = kTokens) {
    return check_copy(from, std::move(to), tokens, device(), device());
  }
};

TEST_P(Copy, RandomLayoutsMatchTheOracle) { check_random_copies(rounds(1000), device(), device()); }

TEST_P(Copy, TwoHeadsReachFourRanks) {
  const std::array<std::int64_t, 4> expected = {0, 0, 1, 1};
  for (std::int64_t rank = 0; const std::int64_t head : expected) {
    const Heads share = Heads::shard(2, 4, rank++);
    EXPECT_EQ(share, heads(head, head + 1, 2));
    check({{}}, {.planes = {{.heads = share}}});
  }
}

TEST_P(Copy, DuplicatedHeadsAreGatheredInOneLaunch) {
  std::vector<RankShape> from;
  from.reserve(8);
  for (int rank = 0; rank < 8; ++rank) {
    from.push_back({.planes = {{.heads = Heads::shard(4, 8, rank)}}});
  }
  const Stats stats = check(from, {.planes = {{.heads = heads(0, 4, 4)}}});
  EXPECT_EQ(stats.path, "local");
  EXPECT_EQ(stats.launches, 1U);
}

TEST_P(Copy, NhdBecomesHnd) {
  for (int rank = 0; rank < 2; ++rank) {
    check({{.planes = {{.heads = heads(0, 4, 4)}}}},
          {.planes = {{.axes = "block head token dim", .heads = Heads::shard(4, 2, rank)}}});
  }
}

TEST_P(Copy, UnequalBlocksAreMappedByTokenPosition) {
  check({{.planes = {{.rows = 4192, .dims = {4}}}, .tokens = 9000}},
        {.planes = {{.rows = 2112, .dims = {4}}}, .tokens = 9000}, range(0, 9000));
}

TEST_P(Copy, APlanarIndexerBlockChangesItsSize) {
  const auto indexer = [](std::int64_t rows) {
    PlaneShape keys{.name = "keys",
                    .axes = "block token dim",
                    .dtype = {.name = "float8_e4m3fn", .bytes = 1},
                    .rows = rows,
                    .dims = {128},
                    .heads = heads(0, 1, 1),
                    .replicated = true,
                    .placement = {{.layer_bytes = 32768, .strides = {rows * 132, 128, 1}}}};
    PlaneShape scales = keys;
    scales.name = "scales";
    scales.dtype = {.name = "float32", .bytes = 4};
    scales.dims = {1};
    scales.placement = {.offset = rows * 128, .layer_bytes = 32768, .strides = {rows * 33, 1, 1}};
    return RankShape{.planes = {keys, scales}};
  };
  check({indexer(16)}, indexer(6));
}

TEST_P(Copy, EachSectionOfConvolutionStateIsSlicedOnItsOwn) {
  // One array [block, channel, 3] whose channels are x, then B, then C.
  const auto state = [](std::int64_t size, std::int64_t rank) {
    RankShape shape{.planes = {}};
    std::int64_t channel = 0;
    for (const auto& [name, total] : {std::pair{"x", 32}, {"b", 8}, {"c", 8}}) {
      shape.planes.push_back(
          {.name = name,
           .axes = "block head dim",
           .rows = 1,
           .dims = {3},
           .heads = Heads::shard(total, size, rank),
           .state = true,
           .placement = {
               {.offset = channel * 6, .layer_bytes = 1024, .strides = {48 / size * 3, 3, 1}}}});
      channel += total / size;
    }
    return shape;
  };
  for (int rank = 0; rank < 4; ++rank) check({state(1, 0)}, state(4, rank));
}

TEST_P(Copy, ContextParallelRanksThatGetNothingStillFinish) {
  for (int rank = 0; rank < 8; ++rank) {
    const Stats stats =
        check({{}}, {.token_shard = {.rank = rank, .size = 8, .run = 4}}, range(0, 12));
    EXPECT_EQ(stats.path, rank < 3 ? "local" : "none");
  }
}

TEST_P(Copy, InterleavedPlanesLeaveTheirNeighboursAlone) {
  const auto plane = [](const char* name, std::int64_t offset) {
    return PlaneShape{
        .name = name,
        .placement = {{.offset = offset, .layer_bytes = 20000, .strides = {256, 64, 32, 1}}}};
  };
  const RankShape interleaved{.planes = {plane("k", 0), plane("v", 32)}};
  Rank source({.planes = {{.name = "k"}, {.name = "v"}}, .seed = 1}, device());
  Rank destination(interleaved, device());
  const Span held = source.hold({.tokens = kTokens});
  for (const char* name : {"v", "k"}) {
    copy(held, destination.expect({.tokens = kTokens, .options = {.planes = {{name}}}}));
    EXPECT_EQ(destination.difference(), "") << name;
  }
}

TEST_P(Copy, OddAddressesAndLengths) {
  const auto at = [](std::int64_t offset, std::int64_t length) {
    return RankShape{.planes = {{.dtype = {.name = "uint8", .bytes = 1},
                                 .dims = {length},
                                 .placement = {{.offset = offset,
                                                .layer_bytes = 32768,
                                                .strides = {8 * length, 2 * length, length, 1}}}}}};
  };
  for (const std::int64_t length : {1, 3, 16, 33, 127, 128}) {
    for (const std::int64_t offset : {1, 2, 4, 8, 15}) {
      check({at(offset, length)}, at(0, length));
      check({at(0, length)}, at(offset, length));
    }
  }
}

TEST_P(Copy, NoTokensMoveNothing) {
  const Stats stats = check({{}}, {}, range(7, 7));
  EXPECT_EQ(stats.path, "none");
  EXPECT_EQ(stats.launches, 0U);
}

TEST_P(Copy, ALargeRequest) {
  check({large_rank("block token head dim")}, large_rank("block head token dim"), range(3, 9000));
}

TEST_P(Copy, APlanTooLargeForLaunchParameters) {
  RankShape shape{.planes = {{.axes = "block head dim", .rows = 1, .dims = {8}}}, .tokens = 5000};
  Rank source(shape, device());
  shape.seed = 1;
  Rank destination(shape, device());
  for (std::uint64_t content = 1; content <= 3; ++content) {
    const Request request{.tokens = range(0, 5000), .content = content};
    const std::array sources = {source.hold(request)};
    const Span target = destination.expect(request);
    ASSERT_GT(plan(sources, target).plan_bytes, detail::gpu::kMaxInlineImageBytes);
    copy(sources, target);
    EXPECT_EQ(destination.difference(), "");
  }
}

TEST_P(Copy, WithinOneCacheOnlyBetweenOtherBlocks) {
  Rank rank({.slots = 2}, device());
  const Span held = rank.hold({.tokens = kTokens});
  EXPECT_TRUE(refused([&] { copy(held, held); }, {"'k'", "both the source and the destination"}));
  copy(held, rank.expect({.tokens = kTokens, .slot = 1}));
  EXPECT_EQ(rank.difference(), "");
}

TEST_P(Copy, ARefusalComesBeforeAnyByteMoves) {
  Rank source({.planes = {{.name = "k"}, {.name = "v", .layers = {0}}}, .seed = 1}, device());
  const Rank destination({.planes = {{.name = "k"}, {.name = "v"}}}, device());
  const Span held = source.hold({.tokens = kTokens});
  EXPECT_TRUE(mismatched([&] { copy(held, destination.span({.tokens = kTokens})); },
                         {"'v'", "layer 1", "head 0"}));
  const std::array<std::int64_t, 3> twice = {5, 2, 5};
  EXPECT_TRUE(
      refused([&] { copy(held, destination.cache().span(twice, range(0, 12), {.layers = {{0}}})); },
              {"block 5 twice"}));
  EXPECT_EQ(destination.difference(), "");
}

TEST_P(Copy, EightThreadsGetIndependentResults) {
  std::array<std::string, 8> differences;
  {
    std::vector<std::jthread> threads;
    threads.reserve(differences.size());
    for (std::string& difference : differences) {
      threads.emplace_back([&difference, seed = threads.size() + 1, on = device()] {
        // On the CPU, more than one task: the threads then share the pool.
        const std::int64_t tokens = on.is_gpu() ? 8 : 132;
        RankShape shape{.planes = {{.dtype = {.name = "void", .bytes = 2048}, .dims = {1}}},
                        .tokens = tokens};
        Rank source(shape, on);
        shape.seed = seed;
        Rank destination(shape, on);
        for (std::uint64_t round = 0; round < 20; ++round) {
          const Request request{.tokens = range(0, tokens), .content = seed * 20 + round};
          copy(source.hold(request), destination.expect(request));
          difference += destination.difference();
        }
      });
    }
  }
  for (const std::string& difference : differences) EXPECT_EQ(difference, "");
}

INSTANTIATE_TEST_SUITE_P(On, Copy, each_device(), device_name);

using CopyGpu = NeedsGpu;

TEST_F(CopyGpu, RandomLayoutsFromTheHost) { check_random_copies(50, Device::cpu(), Device::gpu()); }
TEST_F(CopyGpu, RandomLayoutsToTheHost) { check_random_copies(50, Device::gpu(), Device::cpu()); }

TEST_F(CopyGpu, MoreThanTheBounceBufferHolds) {
  const RankShape shape = large_rank("block token head dim");
  EXPECT_GT(check_copy({shape}, shape, range(0, 9000), Device::cpu(), Device::gpu()).chunks, 1U);
  EXPECT_GT(check_copy({shape}, shape, range(0, 9000), Device::gpu(), Device::cpu()).chunks, 1U);
}

TEST_F(CopyGpu, SourcesOnBothDevices) {
  Rank on_host({.planes = {{.heads = heads(0, 1, 2)}}, .seed = 1});
  Rank on_gpu({.planes = {{.heads = heads(1, 2, 2)}}, .seed = 2}, Device::gpu());
  const std::array sources = {on_host.hold({.tokens = kTokens}), on_gpu.hold({.tokens = kTokens})};
  for (const Device device : {Device::cpu(), Device::gpu()}) {
    Rank destination({}, device);
    copy(sources, destination.expect({.tokens = kTokens}));
    EXPECT_EQ(destination.difference(), "") << device;
  }
}

TEST_F(CopyGpu, CopiesOnOneStreamRunInOrder) {
  Rank first({.seed = 1}, Device::gpu());
  Rank second({.seed = 2}, Device::gpu());
  Rank third({.seed = 3}, Device::gpu());
  const Span held = first.hold({.tokens = kTokens});
  const Span between = second.expect({.tokens = kTokens});
  const detail::gpu::DeviceScope scope(0);
  const detail::ExecutionContext context(0);
  copy(held, between, context.stream());
  copy(between, third.expect({.tokens = kTokens}), context.stream());
  detail::gpu::synchronize(context.stream());
  EXPECT_EQ(third.difference(), "");
}

}  // namespace
}  // namespace kvferry::test
