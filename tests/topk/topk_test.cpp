// Every top-k variant, on the CPU and on a GPU, against a full sort.
#include "kvferry/topk.hpp"

#include <algorithm>
#include <map>

#include "runtime/gpu.hpp"
#include "support/checks.hpp"
#include "support/scores.hpp"
#include "topk/cpu/select.hpp"
#include "topk/launch.hpp"

namespace kvferry::test {
namespace {

namespace inner = detail::topk;
using Variants = std::map<std::string, TopkTrial::Run>;

Variants cpu_variants() {
  const auto portable = [](const Scores& scores, std::int64_t k, std::int32_t* out,
                           const TopkOptions& options) {
    inner::select_on_cpu(inner::Problem::of(scores, k, out, options), inner::portable_loops());
  };
  return {{"routed", topk}, {"portable", portable}};
}

/// The variants without clusters are those that a GPU without clusters would run.
Variants gpu_variants(const TopkCase& test_case, bool all_clusters) {
  Variants variants = {{"routed", topk}};
  const detail::gpu::DeviceScope scope(0);
  const inner::ProblemShape size{.rows = static_cast<std::uint32_t>(test_case.rows),
                                 .width = static_cast<std::uint32_t>(test_case.width),
                                 .k = static_cast<std::uint32_t>(test_case.k)};
  for (const inner::KernelRoute& route : possible_routes(size, inner::gpu_caps(0))) {
    if (!all_clusters && route.cluster > 2 && route.cluster != 6 && route.cluster != 16) continue;
    variants[detail::concat(route)] = [route](const Scores& scores, std::int64_t k,
                                              std::int32_t* out, const TopkOptions& options) {
      launch(route, inner::Problem::of(scores, k, out, options), {});
    };
  }
  return variants;
}

class Topk : public OnEachDevice {
 protected:
  /// Checks every variant. Returns the trial, which holds the deterministic result.
  static TopkTrial check(const TopkCase& test_case, bool all_clusters = true) {
    TopkTrial trial(test_case, device());
    for (const auto& [name, variant] :
         device().is_gpu() ? gpu_variants(test_case, all_clusters) : cpu_variants()) {
      EXPECT_EQ(trial.run_and_check(false, variant), "") << name << ", seed " << test_case.seed;
      EXPECT_EQ(trial.run_and_check(true, variant), "")
          << name << ", seed " << test_case.seed << ", deterministic";
    }
    return trial;
  }
};

TEST_P(Topk, RandomCasesMatchTheOracle) {
  for (std::uint64_t seed = 0; seed < rounds(400) && !HasFailure(); ++seed) {
    check(random_topk_case(seed, 50000));
  }
}

TEST_P(Topk, EveryPatternAtEveryLength) {
  for (const Pattern& scores : patterns()) {
    for (const std::int64_t width : {4096, 8320, 70001}) check({.scores = scores, .width = width});
  }
}

TEST_P(Topk, NarrowRangesOverManyRows) {
  for (const std::int64_t width : {16385, 40000}) {
    check({.scores = pattern("narrow"), .rows = 33, .width = width});
  }
  check({.scores = pattern("uniform"), .rows = 8, .width = 262144});
}

TEST_P(Topk, AMillionScores) {
  for (const std::int64_t k : {1, 4096}) check({.width = 1U << 20U, .k = k});
}

TEST_P(Topk, ASingleInfinityIsSelected) {
  const std::vector<std::int32_t> got =
      check({.scores = pattern("one infinity"), .k = 1024}).result(0);
  EXPECT_EQ(std::ranges::count(got, 4096 / 3), 1);
}

TEST_P(Topk, LengthsAreClamped) {
  const TopkTrial trial =
      check({.rows = 18, .width = 100, .k = 3, .lengths = {1, -1, 1L << 40U}, .next_n = 6});
  for (const std::int64_t row : {0, 1, 2, 3, 4, 6, 11}) {
    EXPECT_EQ(trial.result(row), (std::vector<std::int32_t>{-1, -1, -1}));
  }
  EXPECT_EQ(trial.result(5), (std::vector<std::int32_t>{0, -1, -1}));
}

TEST_P(Topk, FortyFiveTiesAtRankKGoTheSameWayEachTime) {
  const Pattern ties{.name = "ties", .score = [](std::int64_t i, std::int64_t, Random&) {
                       if (i % 500 == 1) return 0.0F;
                       return i % 10 == 0 && i < 20300 ? 1.0F : -1.0F;
                     }};
  TopkTrial trial = check({.scores = ties, .width = 22500});
  for (int call = 0; call < 10; ++call) EXPECT_EQ(trial.run_and_check(true), "");
}

TEST_P(Topk, ARowThatMisleadsEverySample) {
  for (const float bias : {2.0F, -2.0F}) check(misleading_case(bias));
}

// Small enough for compute-sanitizer's racecheck, which takes many minutes on the other tests.
TEST_P(Topk, EachWayThroughAKernelOnce) {
  for (const char* name : {"normal", "denormal", "mostly NaN"}) {
    for (const std::int64_t width : {3001, 17001}) {
      check({.scores = pattern(name),
             .width = width,
             .k = 512,
             .block_tokens = width == 3001 ? 64 : 0},
            /*all_clusters=*/false);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(On, Topk, each_device(), device_name);

class TopkGpu : public NeedsGpu {};

TEST_F(TopkGpu, DomainsGiveTheSameResult) {
  for (const bool balanced : {false, true}) {
    const Domains domains({.count = balanced ? 2 : 3, .balanced = balanced, .min_scores = 0});
    const auto sharded = [&](const Scores& scores, std::int64_t k, std::int32_t* out,
                             TopkOptions options) {
      options.domains = &domains;
      topk(scores, k, out, options);
    };
    for (std::uint64_t seed = 0; seed < 20; ++seed) {
      TopkTrial trial(random_topk_case(seed, 100000), Device::gpu());
      EXPECT_EQ(trial.run_and_check(seed % 2 == 0, sharded), "") << "seed " << seed;
    }
  }
}

}  // namespace
}  // namespace kvferry::test
