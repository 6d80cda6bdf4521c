// The router and the domain planner. Both are pure, so they are tested with made-up GPUs.
#include "topk/route.hpp"

#include <array>
#include <cmath>

#include "kvferry/topk.hpp"
#include "support/checks.hpp"
#include "topk/domain_plan.hpp"

namespace kvferry::test {
namespace {

using detail::topk::DomainShare;
using detail::topk::GpuCaps;
using detail::topk::KernelRoute;
using detail::topk::ProblemShape;

constexpr GpuCaps kLarge{.sm_count = 132,
                         .clusters = {.medium_blocks = 16, .large_blocks = 16},
                         .shared_bytes = 227U << 10U};
constexpr GpuCaps kNoClusters{.sm_count = 108, .shared_bytes = 163U << 10U};
constexpr GpuCaps kSmall{
    .sm_count = 8, .clusters = {.medium_blocks = 2, .large_blocks = 2}, .shared_bytes = 99U << 10U};
constexpr GpuCaps kSmallGroups{.sm_count = 78,
                               .clusters = {.medium_blocks = 16, .large_blocks = 10},
                               .shared_bytes = 227U << 10U};

std::string route_of(std::uint32_t rows, std::uint32_t width, const GpuCaps& caps) {
  return detail::concat(choose_route({.rows = rows, .width = width, .k = 2048}, caps));
}

TEST(KernelRoute, EveryShapeHasARunnableRoute) {
  for (const GpuCaps& caps : {kLarge, kNoClusters, kSmall, kSmallGroups}) {
    for (const std::uint32_t rows : {1U, 2U, 7U, 33U, 66U, 67U, 133U, 1024U, 1U << 26U}) {
      for (const std::uint32_t width : {0U, 1U, 4096U, 4097U, 16384U, 16385U, 100000U, 1U << 30U}) {
        for (const std::uint32_t k : {1U, 512U, 2048U, 2049U, 4096U}) {
          const ProblemShape shape{.rows = rows, .width = width, .k = k};
          const KernelRoute route = choose_route(shape, caps);
          ASSERT_TRUE(can_run(route, shape, caps)) << rows << " x " << width << ", k " << k;
          const std::uint32_t resident = caps.sm_count * detail::topk::kLargeBlock / route.threads;
          ASSERT_TRUE(route.cluster == 1 || rows * route.cluster <= resident) << route;
        }
      }
    }
  }
}

TEST(KernelRoute, DependsOnTheShapeAndTheGpu) {
  EXPECT_EQ(route_of(1024, 4096, kLarge), "registers 256");
  EXPECT_EQ(route_of(1, 8192, kLarge), "registers 512");
  EXPECT_EQ(route_of(1, 16384, kLarge), "cluster 4x512");
  EXPECT_EQ(route_of(100, 16384, kLarge), "registers 1024");
  EXPECT_EQ(detail::concat(choose_route({.rows = 1, .width = 16384, .k = 4096}, kLarge)),
            "registers 1024");
  EXPECT_EQ(route_of(1, 131072, kLarge), "cluster 16x512");
  EXPECT_EQ(route_of(1, 131073, kLarge), "cluster 16x1024");
  EXPECT_EQ(route_of(8, 262144, kLarge), "cluster 8x512");
  EXPECT_EQ(route_of(9, 262144, kLarge), "cluster 8x512");
  EXPECT_EQ(route_of(16, 65536, kLarge), "cluster 6x1024");
  EXPECT_EQ(route_of(32, 65536, kLarge), "cluster 6x512");
  EXPECT_EQ(route_of(64, 262144, kLarge), "cluster 2x1024");
  EXPECT_EQ(route_of(1024, 262144, kLarge), "stream 512");
  EXPECT_EQ(route_of(1, 262144, kNoClusters), "stream 1024");
  EXPECT_EQ(route_of(8, 262144, kSmall), "stream 512");
}

TEST(KernelRoute, AClusterFitsTheLimitForItsOwnBlocks) {
  EXPECT_EQ(route_of(1, 1U << 21U, kLarge), "cluster 16x1024");
  EXPECT_EQ(route_of(1, 1U << 21U, kSmallGroups), "cluster 16x512");
  const ProblemShape needs_large_blocks{.rows = 1, .width = 262144, .k = 4096};
  EXPECT_EQ(detail::concat(choose_route(needs_large_blocks, kSmallGroups)), "cluster 8x1024");
}

TEST(KernelRoute, TooLittleSharedMemoryIsNamed) {
  const auto error = error_of([] { route_of(1, 100000, {.sm_count = 1, .shared_bytes = 49152}); });
  EXPECT_TRUE(is_error(error, ErrorCode::system, {"shared memory", "49152 B"}));
}

std::vector<GpuCaps> topology(const std::vector<std::uint32_t>& sm_counts) {
  std::vector<GpuCaps> partition_caps;
  partition_caps.reserve(sm_counts.size());
  for (const std::uint32_t sms : sm_counts) {
    partition_caps.push_back({.sm_count = sms,
                              .clusters = {.medium_blocks = 8, .large_blocks = 8},
                              .shared_bytes = kLarge.shared_bytes});
  }
  return partition_caps;
}

/// Returns what is wrong, or nothing if the shares keep requests whole, are consecutive, cover all
/// rows and are proportional.
std::string_view check_shares(const ProblemShape& shape, std::uint32_t next_n,
                              const std::vector<GpuCaps>& partition_caps) {
  const std::vector<DomainShare> shares = plan_domains(shape, next_n, partition_caps, 0);
  double total = 0;
  for (const GpuCaps& caps : partition_caps) total += caps.sm_count;
  if (shares.empty()) return shape.rows / next_n < 16 ? "" : "it is not sharded";
  std::uint32_t next = 0;
  for (std::size_t i = 0; i < partition_caps.size(); ++i) {
    const DomainShare share = shares.at(i);
    const ProblemShape part{.rows = share.rows, .width = shape.width, .k = shape.k};
    if (share.first_row != next) return "shares overlap, or leave a gap";
    if (share.rows % next_n != 0) return "a request is split";
    if (std::abs(share.rows - shape.rows * (partition_caps[i].sm_count / total)) > next_n)
      return "unfair";
    if (!can_run(choose_route(part, partition_caps[i]), part, partition_caps[i]))
      return "a share cannot run";
    next += share.rows;
  }
  return next == shape.rows ? "" : "rows are left out";
}

TEST(DomainPlan, KeepsRequestsWholeAndCoversEachOnce) {
  for (const std::vector<GpuCaps>& partition_caps :
       {topology({66, 66}), topology({64, 68}), topology({8, 124}), topology({40, 40, 52}),
        topology({32, 32, 32, 36})}) {
    for (std::uint32_t requests = 1; requests <= 1024; ++requests) {
      for (const std::uint32_t next_n : {1U, 2U, 3U, 4U}) {
        for (const std::uint32_t width : {4096U, 16384U, 65536U, 262144U}) {
          for (const std::uint32_t k : {512U, 1024U, 2048U}) {
            ASSERT_EQ(check_shares({.rows = requests * next_n, .width = width, .k = k}, next_n,
                                   partition_caps),
                      "")
                << requests << " requests of " << next_n << " rows";
          }
        }
      }
    }
  }
}

TEST(DomainPlan, OneRequestOrLittleWorkTakesTheWholeGpu) {
  const std::vector<GpuCaps> partition_caps = topology({64, 68});
  EXPECT_TRUE(
      plan_domains({.rows = 4, .width = 1U << 20U, .k = 512}, 4, partition_caps, 0).empty());
  EXPECT_TRUE(plan_domains({.rows = 10, .width = 100, .k = 8}, 1, partition_caps, 1001).empty());
  EXPECT_EQ(plan_domains({.rows = 10, .width = 100, .k = 8}, 1, partition_caps, 1000).size(), 2U);
}

TEST(TopkArguments, WhatPythonCannotPassIsRefusedToo) {
  const std::array<float, 8> values{};
  std::array<std::int32_t, 4> out{};
  const Scores good{.data = values.data(), .rows = 2, .width = 4};
  const auto calling = [&](Scores scores, TopkOptions options = {}) {
    return [&out, scores, options] { topk(scores, 2, out.data(), options); };
  };
  const auto* odd = reinterpret_cast<const std::byte*>(values.data()) + 2;
  EXPECT_TRUE(refused(calling({.rows = 2, .width = 4}), {"scores is null"}));
  EXPECT_TRUE(refused(calling({.data = odd, .rows = 1, .width = 4}), {"scores is not aligned"}));
  EXPECT_TRUE(refused(calling({.data = odd, .rows = -1}), {"rows is -1"}));
  EXPECT_TRUE(refused(calling({.data = odd, .rows = 1, .width = 1L << 31U}), {"width of scores"}));
  EXPECT_TRUE(refused(calling(good, {.out_stride = 1}), {"row stride of out is 1"}));
  EXPECT_TRUE(refused([&] { topk(good, 2, nullptr); }, {"out is null"}));
}

}  // namespace
}  // namespace kvferry::test
