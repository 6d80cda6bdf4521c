// Plans between pinned host memory and a GPU, and the policy that picks their method.
#include "copy/policy.hpp"
#include "support/checks.hpp"
#include "support/pin.hpp"
#include "support/scenario.hpp"

namespace kvferry::test {
namespace {

using detail::choose_method;
using detail::CopyDirection;

TEST(Policy, ChoosesByDirectionAndMeanSize) {
  const CopyPolicy policy{.dma_bytes_to_gpu = 1000, .dma_bytes_to_host = 100};
  EXPECT_EQ(choose_method(policy, CopyDirection::to_gpu, 10, 9999).method, CopyMethod::kernel);
  EXPECT_EQ(choose_method(policy, CopyDirection::to_gpu, 10, 10000).method, CopyMethod::dma);
  EXPECT_EQ(choose_method(policy, CopyDirection::to_host, 10, 999).method, CopyMethod::kernel);
  EXPECT_EQ(choose_method(policy, CopyDirection::to_host, 10, 1000).method, CopyMethod::dma);
  EXPECT_EQ(choose_method(policy, CopyDirection::to_gpu, 1, 1).method, CopyMethod::dma);
  EXPECT_EQ(choose_method(policy, CopyDirection::to_gpu, 2, 2).reason,
            "fragments to the GPU average under 1000 B");
}

TEST(Policy, AMethodCanBeForced) {
  EXPECT_EQ(
      choose_method({.method = CopyMethod::kernel}, CopyDirection::to_gpu, 1, 1U << 30U).method,
      CopyMethod::kernel);
  EXPECT_EQ(choose_method({.method = CopyMethod::dma}, CopyDirection::to_host, 99, 99).method,
            CopyMethod::dma);
}

TEST(Policy, ValuesOutOfRangeAreRefused) {
  EXPECT_TRUE(refused([] { detail::validate(CopyPolicy{.max_sms = 0}); }, {"max_sms is 0"}));
  EXPECT_TRUE(refused([] { detail::validate(CopyPolicy{.dma_bytes_to_host = -1}); },
                      {"dma_bytes_to_host is -1"}));
}

using HostCopyGpu = NeedsGpu;

TEST_F(HostCopyGpu, RandomLayoutsByEachMethod) {
  for (std::uint64_t seed = 0; seed < 90; ++seed) {
    const bool to_gpu = seed % 2 == 0;
    const Scenario scenario = random_scenario(seed, to_gpu ? Device::cpu() : Device::gpu(),
                                              to_gpu ? Device::gpu() : Device::cpu());
    std::vector<Pin> pins;
    if (!to_gpu) pins.push_back(pin(scenario.destination.memory()));
    for (const Rank& rank : scenario.ranks) {
      if (to_gpu) pins.push_back(pin(rank.memory()));
    }
    const CopyPolicy policy{.method = static_cast<CopyMethod>(seed % 3),
                            .max_sms = static_cast<int>(1 + seed % 5)};
    const Stats stats = copy(scenario.sources, scenario.target, {}, {.policy = policy});
    ASSERT_EQ(scenario.destination.difference(), "") << "seed " << seed;
    ASSERT_EQ(stats.chunks, 0U) << "seed " << seed;
  }
}

/// Blocks of 256 KiB.
RankShape large_blocks(const char* axes, std::uint64_t seed) {
  return {.planes = {{.axes = axes,
                      .dtype = {.name = "void256", .bytes = 256},
                      .rows = 256,
                      .dims = {1},
                      .heads = heads(0, 4, 4)}},
          .tokens = 2048,
          .seed = seed};
}

TEST_F(HostCopyGpu, TheMethodFollowsTheFragmentSize) {
  const CopyOptions options{.policy = {.dma_bytes_to_gpu = 256 << 10,
                                       .dma_bytes_to_host = 4 << 20,
                                       .max_sms_to_host = 1}};
  const Request request{.tokens = range(0, 2048)};
  Rank host(large_blocks("block head token dim", 1));
  const Pin pinned = pin(host.memory());
  Rank alike(large_blocks("block head token dim", 2), Device::gpu());
  Rank transposed(large_blocks("block token head dim", 3), Device::gpu());

  const Stats large = copy(host.hold(request), alike.expect(request), {}, options);
  EXPECT_EQ(large.method, "dma");
  EXPECT_EQ(large.launches, 1U);
  const Stats small = copy(host.span(request), transposed.expect(request), {}, options);
  EXPECT_EQ(small.method, "kernel");
  EXPECT_EQ(small.launches, 1U);
  EXPECT_EQ(small.sms, static_cast<std::uint64_t>(options.policy.max_sms));
  EXPECT_EQ(alike.difference() + transposed.difference(), "");

  const Request other{.tokens = request.tokens, .content = 2};
  const Stats to_host = copy(alike.hold(other), host.expect(other), {}, options);
  EXPECT_EQ(to_host.method, "kernel");
  EXPECT_EQ(to_host.sms, 1U);
  EXPECT_EQ(host.difference(), "");
}

TEST_F(HostCopyGpu, PinnedInTwoHalvesOrInOne) {
  const Request request{.tokens = range(0, 2048)};
  Rank host(large_blocks("block head token dim", 1));
  const Span source = host.hold(request);
  const std::size_t half = host.memory().size() / 8192 * 4096;
  const auto check = [&](CopyMethod method, const char* expected) {
    Rank destination(large_blocks("block head token dim", 2), Device::gpu());
    EXPECT_EQ(copy(source, destination.expect(request), {}, {.policy = {.method = method}}).method,
              expected);
    EXPECT_EQ(destination.difference(), "") << expected;
  };
  const Pin first = pin(host.memory().first(half));
  check(CopyMethod::dma, "bounce");
  const Pin second = pin(host.memory().subspan(half));
  check(CopyMethod::dma, "dma");
  check(CopyMethod::kernel, "kernel");
}

}  // namespace
}  // namespace kvferry::test
