#include <algorithm>
#include <atomic>
#include <latch>
#include <thread>

#include "runtime/context_pool.hpp"
#include "runtime/cpu/thread_pool.hpp"
#include "runtime/handle_state.hpp"
#include "runtime/os/cpu_affinity.hpp"
#include "runtime/os/doorbell.hpp"
#include "runtime/serialize.hpp"
#include "support/checks.hpp"

namespace kvferry::test {
namespace {

class Counter : public detail::ThreadPool::Batch {
 public:
  explicit Counter(std::size_t tasks) : runs_(tasks) {}

  void run(std::size_t task) noexcept override { ++runs_[task]; }
  void finished() noexcept override { finished_.count_down(); }

  void wait() const { finished_.wait(); }
  [[nodiscard]] bool each_ran_once() const {
    return std::ranges::all_of(runs_, [](int runs) { return runs == 1; });
  }

 private:
  std::vector<std::atomic<int>> runs_;
  std::latch finished_{1};
};

TEST(ThreadPool, RunsEachTaskOnce) {
  Counter submitted(1000);
  Counter awaited(333);
  detail::ThreadPool pool(3);
  pool.submit(submitted, 1000);
  pool.run(awaited, 333);
  EXPECT_TRUE(awaited.each_ran_once());
  submitted.wait();
  EXPECT_TRUE(submitted.each_ran_once());
}

TEST(Doorbell, NoRingIsLost) {
  constexpr int kRings = 1000;
  detail::Doorbell there;
  detail::Doorbell back;
  const auto deadline = detail::Clock::now() + std::chrono::seconds(60);
  const auto await = [&](detail::Doorbell& bell) {
    while (!bell.consume_ring() && detail::Clock::now() < deadline) bell.sleep(-1, deadline);
  };
  const std::jthread echo([&] {
    for (int i = 0; i < kRings; ++i) {
      await(there);
      back.ring();
    }
  });
  for (int i = 0; i < kRings; ++i) {
    there.ring();
    await(back);
  }
  EXPECT_TRUE(detail::Clock::now() < deadline);
}

TEST(Serialize, ASpecSurvivesTheRoundTrip) {
  CacheSpec spec{
      .model = "org/model", .token_shard = {.rank = 1, .size = 2, .run = 8}, .planes = {}};
  PlaneSpec& plane = spec.planes.emplace_back();
  plane.name = "k";
  plane.row_shape = {3, 5};
  plane.layers = {0, 7};
  plane.state = true;
  EXPECT_TRUE(detail::from_bytes<CacheSpec>(detail::to_bytes(spec)) == spec);
}

TEST(Serialize, AHugeCountIsRefusedBeforeItIsAllocated) {
  const std::string count(4, '\xff');
  EXPECT_TRUE(
      refused([&] { detail::from_bytes<std::vector<std::int64_t>>(count); }, {"cut short"}));
  EXPECT_TRUE(refused([&] { detail::from_bytes<std::vector<std::string>>(count); }, {"cut short"}));
}

using ContextPoolGpu = NeedsGpu;

TEST_F(ContextPoolGpu, AWarmPoolAcquiresWithoutAllocating) {
  const detail::gpu::DeviceScope scope(0);
  detail::ContextPool pool;
  pool.reserve(0, 2);
  const std::uint64_t before = detail::allocation_count();
  for (int round = 0; round < 10; ++round) {
    const auto first = pool.acquire(0);
    const auto second = pool.acquire(0);
    EXPECT_NE(first->stream().handle, second->stream().handle);
  }
  EXPECT_EQ(detail::allocation_count(), before);
}

TEST(HandleState, WakingWaitersDoesNotEndAWait) {
  using namespace std::chrono_literals;
  detail::HandleState state([](ErrorCode) {}, 10us);
  std::atomic<bool> expired{false};
  const std::jthread worker([&] {
    while (!expired) state.wake_waiters();
    state.finish({}, std::nullopt);
  });
  const detail::Time deadline = detail::Clock::now() + 20ms;
  EXPECT_FALSE(state.wait_until(deadline));
  EXPECT_GE(detail::Clock::now(), deadline);
  expired = true;
  EXPECT_TRUE(state.wait_until(detail::kNever));
}

TEST(CpuAffinity, TheKernelsListsAreParsed) {
  const cpu_set_t cores = detail::parse_core_list("0-2,5,64-65\n");
  EXPECT_EQ(CPU_COUNT(&cores), 6);
  EXPECT_TRUE(CPU_ISSET(2, &cores) && CPU_ISSET(5, &cores) && CPU_ISSET(65, &cores));
  const cpu_set_t none = detail::cores_near("no such device");
  EXPECT_EQ(CPU_COUNT(&none), 0);
}

TEST(CpuAffinity, AScopeNarrowsTheThreadsCoresOnlyToAllowedOnes) {
  const auto allowed = [] {
    cpu_set_t cores{};
    sched_getaffinity(0, sizeof cores, &cores);
    return CPU_COUNT(&cores);
  };
  const int before = allowed();
  {
    const detail::AffinityScope none(detail::parse_core_list(""));
    EXPECT_EQ(allowed(), before);
    const detail::AffinityScope one(detail::parse_core_list(std::to_string(sched_getcpu())));
    EXPECT_EQ(allowed(), 1);
  }
  EXPECT_EQ(allowed(), before);
}

}  // namespace
}  // namespace kvferry::test
