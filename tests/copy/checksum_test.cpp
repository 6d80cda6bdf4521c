#include "copy/checksum.hpp"

#include <set>
#include <thread>

#include "copy/cpu/run_plan.hpp"
#include "copy/cpu/sum_cells.hpp"
#include "copy/executor.hpp"
#include "kvferry/copy.hpp"
#include "support/checks.hpp"
#include "support/scenario.hpp"

namespace kvferry::test {
namespace {

using detail::Access;
using detail::Plan;

std::uint64_t sum_on(Device device, Plan plan) {
  detail::Doorbell doorbell;
  detail::Executor executor(detail::ContextPool::shared(), doorbell, 1);
  const detail::Chunk whole = plan.whole();
  executor.start({.kind = detail::Executor::JobKind::checksum,
                  .plan = std::make_shared<Plan>(std::move(plan)),
                  .chunk = whole,
                  .device = device});
  std::vector<detail::Executor::Result> results;
  for (; results.empty(); std::this_thread::yield()) executor.collect(results);
  EXPECT_TRUE(no_error(results[0].error));
  return results[0].checksum;
}

/// The reference checksum: packs the cells, and sums them byte by byte.
std::uint64_t sum_of_bytes(const Plan& gather) {
  std::vector<std::byte> linear(gather.linear_bytes());
  detail::cpu::run_plan(gather, gather.whole(), linear.data());
  std::uint64_t sum = 0;
  for (std::size_t i = 0; i < linear.size(); ++i)
    sum += detail::checksum::of_bytes(i, std::to_integer<std::uint64_t>(linear[i]));
  return sum;
}

using Checksum = OnEachDevice;

TEST_P(Checksum, IsTheSameInAnyLayoutAndOnAnyDevice) {
  for (std::uint64_t seed = 0; seed < rounds(300) && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const Scenario here = random_scenario(80000 + seed, device(), device());
    const Scenario on_host = random_scenario(80000 + seed, {}, {});
    copy(here.sources, here.target);
    ASSERT_EQ(here.destination.difference(), "");
    const auto sources = Access::data(here.sources);
    const detail::SpanData& target = *Access::data(here.target);
    const auto shares = elect(sources, target);
    for (std::size_t i = 0; i < shares.size(); ++i) {
      if (shares[i].bytes == 0) continue;
      const std::uint64_t expected =
          sum_of_bytes(Plan::gather(*Access::data(on_host.sources[i]), shares[i].boxes));
      EXPECT_EQ(sum_on(device(), Plan::gather(*sources[i], shares[i].boxes)), expected);
      EXPECT_EQ(sum_on(device(), Plan::scatter(*sources[i], shares[i].boxes, target)), expected);
    }
  }
}

Plan gather_all(const Span& span) {
  const detail::SpanPtr& data = Access::data(span);
  return Plan::gather(*data, elect({&data, 1}, *data)[0].boxes);
}

TEST_P(Checksum, ALargeSumAddsUpFromManyThreadsOrBlocks) {
  const Request request{.tokens = range(0, 40000)};  // More tiles than the kernel has blocks.
  Rank on_host(bulky(1, 40000));
  Rank here(bulky(2, 40000), device());
  EXPECT_EQ(sum_on(device(), gather_all(here.hold(request))),
            sum_of_bytes(gather_all(on_host.hold(request))));
}

TEST(ChecksumOfCells, EveryFlippedBitAndEverySwapOfTwoRowsIsSeen) {
  Rank rank({.planes = {{.layers = {0}}}, .tokens = 8});
  const Plan plan = gather_all(rank.hold({.tokens = range(0, 8)}));
  const auto sum = [&] { return detail::cpu::sum_cells(plan, plan.whole()); };
  const auto row = [&](std::uint32_t flat_row) {
    const std::uint64_t address = plan.view().locate(plan.view().piece(0), flat_row).source;
    return std::span(reinterpret_cast<std::byte*>(address), 64);
  };
  std::set<std::uint64_t> seen = {sum()};
  for (std::uint32_t flat_row = 0; flat_row < 8; ++flat_row) {
    for (std::size_t bit = 0; bit < 512; ++bit) {
      row(flat_row)[bit / 8] ^= std::byte{1} << bit % 8;
      EXPECT_TRUE(seen.insert(sum()).second);
      row(flat_row)[bit / 8] ^= std::byte{1} << bit % 8;
    }
    for (std::uint32_t other = 0; other < flat_row; ++other) {
      std::ranges::swap_ranges(row(flat_row), row(other));
      EXPECT_TRUE(seen.insert(sum()).second);
      std::ranges::swap_ranges(row(flat_row), row(other));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(On, Checksum, each_device(), device_name);

}  // namespace
}  // namespace kvferry::test
