// Under ThreadSanitizer the emulator finds planted races, and accepts what CUDA orders.
#include <cuda_runtime.h>
#include <gtest/gtest.h>

// NOLINTNEXTLINE: the sanitizer's own name for it.
extern "C" [[gnu::visibility("default")]] const char* __tsan_default_options() {
  return "halt_on_error=1";
}

namespace kvferry::test {
namespace {

constexpr std::uint32_t kThreads = 64;

/// In a cluster of two blocks, thread `writer` writes a word in the first block's shared memory,
/// all threads run `between`, and thread 0 reads the word.
std::uint32_t pass_word(std::uint32_t writer, void (*between)()) {
  std::uint32_t got = 0;
  emulator::run({.blocks = 2, .threads = kThreads, .shared_bytes = 8}, [&] {
    auto* word = reinterpret_cast<std::uint32_t*>(emulator::shared(0));
    const std::uint32_t own = emulator::block() * kThreads + emulator::thread();
    if (own == writer) *word = 7;
    between();
    if (own == 0) got = *word;
  });
  return got;
}

void shuffle() { __shfl_sync(~0U, 0U, 0); }

void cluster_barrier() {
  __cluster_barrier_arrive();
  __cluster_barrier_wait();
}

void relaxed_cluster_barrier() {
  __cluster_barrier_arrive_relaxed();
  __cluster_barrier_wait();
}

TEST(EmulatorRaces, BarriersOrder) {
  EXPECT_EQ(pass_word(1, __syncwarp), 7U);
  EXPECT_EQ(pass_word(kThreads - 1, __syncthreads), 7U);
  EXPECT_EQ(pass_word(kThreads, cluster_barrier), 7U);
}

// NOLINTNEXTLINE(readability-function-cognitive-complexity): that of GoogleTest's macro.
void expect_race(std::uint32_t writer, void (*between)()) {
  EXPECT_DEATH(pass_word(writer, between), "data race");
}

TEST(EmulatorRaces, NothingElseOrders) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  expect_race(1, shuffle);
  expect_race(kThreads, __syncthreads);
  expect_race(kThreads, relaxed_cluster_barrier);
}

}  // namespace
}  // namespace kvferry::test
