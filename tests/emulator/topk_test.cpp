// The top-k kernels' own source, run on the CPU. This tests their logic and barriers where there is
// no GPU; it says nothing of the code that nvcc makes, or of speed.
#include <gtest/gtest.h>

#include "runtime/require.hpp"
#include "support/scores.hpp"
#include "topk/launch.hpp"
#include "topk/sample.hpp"

// Defined only after the headers shared with the library, which must compile as they do there.
#define __CUDA_ARCH__ 900  // NOLINT
#include "topk/cuda/kernel.cuh"

namespace kvferry::test {
namespace {

namespace inner = detail::topk;
using Kind = inner::KernelRoute::Kind;

constexpr inner::GpuCaps kCaps{.sm_count = 132,
                               .clusters = {.medium_blocks = 16, .large_blocks = 16},
                               .shared_bytes = 227U << 10U};

template <typename Format, std::uint32_t Threads, Kind Which>
void select_row(const inner::KernelArgs& arguments) {
  inner::RowSelection<Format, Threads, Which>(arguments, emulator::shared(emulator::block())).run();
}

template <std::uint32_t Threads, Kind Which, std::uint32_t Blocks = 1>
struct Emulated {
  static constexpr inner::KernelRoute kRoute{.kind = Which, .threads = Threads, .cluster = Blocks};

  static void run(const Scores& scores, std::int64_t k, std::int32_t* out,
                  const TopkOptions& options) {
    const auto problem = inner::Problem::of(scores, k, out, options);
    const inner::KernelArgs arguments{problem, inner::longest_for_small_sample(Threads, problem.k)};
    constexpr std::array kByType{select_row<inner::Float32, Threads, Which>,
                                 select_row<inner::HalfFormat<ScoreType::bfloat16>, Threads, Which>,
                                 select_row<inner::HalfFormat<ScoreType::float16>, Threads, Which>};
    const std::int64_t item = inner::bytes_of(scores.type);
    for (std::uint32_t row = 0; row < problem.rows; ++row) {
      const inner::RowExtent extent = problem.extent(row);
      emulator::run({.number = row,
                     .blocks = Blocks,
                     .threads = Threads,
                     .shared_bytes = shared_bytes(kRoute, inner::shape_of(problem)),
                     .readable = {static_cast<const std::byte*>(scores.data) + extent.offset * item,
                                  static_cast<std::size_t>(extent.count * item)}},
                    [&] { kByType.at(static_cast<std::size_t>(scores.type))(arguments); });
    }
  }
};

template <typename Variant>
class EmulatedKernel : public testing::Test {
 protected:
  static void check(const TopkCase& test_case) {
    const inner::ProblemShape size{.rows = 1,
                                   .width = static_cast<std::uint32_t>(test_case.width),
                                   .k = static_cast<std::uint32_t>(test_case.k)};
    ASSERT_TRUE(can_run(Variant::kRoute, size, kCaps));
    EXPECT_EQ(
        TopkTrial(test_case, Device::cpu()).run_and_check(test_case.seed % 3 == 0, Variant::run),
        "")
        << Variant::kRoute << ", seed " << test_case.seed;
  }

  static constexpr bool kShort = Variant::kRoute.kind == Kind::registers;
};

using Variants = testing::Types<Emulated<256, Kind::registers>, Emulated<1024, Kind::stream>,
                                Emulated<512, Kind::cluster, 2>, Emulated<512, Kind::cluster, 6>>;
TYPED_TEST_SUITE(EmulatedKernel, Variants);

TYPED_TEST(EmulatedKernel, RandomCasesMatchTheOracle) {
  for (std::uint64_t seed = 0; seed < 40; ++seed) {
    TopkCase test_case = random_topk_case(seed, this->kShort ? 4096 : 60000);
    if (this->kShort) test_case.width = std::min<std::int64_t>(test_case.width, 4096);
    this->check(test_case);
  }
}

TYPED_TEST(EmulatedKernel, EveryPattern) {
  std::uint64_t seed = 0;
  for (const Pattern& scores : patterns()) {
    this->check({.scores = scores, .width = this->kShort ? 4095 : 70001, .seed = ++seed});
    // Such a seed asks for the deterministic mode, in which a short row goes another way.
    if (this->kShort) this->check({.scores = scores, .width = 4095, .seed = 3 * seed});
  }
}

using Split = Emulated<512, Kind::cluster, 4>;

// Widths at which the last slice is short, all slices are full, and the row no longer fits.
TEST(EmulatedSplit, EdgesOfTheSlices) {
  std::uint64_t seed = 0;
  for (const std::int64_t width : {8193, 32768, 32769}) {
    for (const std::int64_t k : {1, 4096}) {
      ++seed;
      TopkTrial trial({.width = width, .k = k, .skew = width % 3, .block_tokens = 64, .seed = seed},
                      Device::cpu());
      for (const bool deterministic : {false, true})
        EXPECT_EQ(trial.run_and_check(deterministic, Split::run), "") << width << ", k " << k;
    }
  }
}

TEST(EmulatedSplit, EveryPatternAndType) {
  constexpr std::array kTypes{ScoreType::float32, ScoreType::bfloat16, ScoreType::float16};
  std::uint64_t seed = 0;
  for (const Pattern& scores : patterns()) {
    ++seed;
    TopkTrial trial({.scores = scores, .width = 20001, .type = kTypes.at(seed % 3), .seed = seed},
                    Device::cpu());
    for (const bool deterministic : {false, true})
      EXPECT_EQ(trial.run_and_check(deterministic, Split::run), "") << scores.name;
  }
}

#ifndef __SANITIZE_THREAD__  // It has more threads than ThreadSanitizer can follow.
TEST(EmulatedSplit, TheLargestClusterWithFullSlices) {
  for (const char* name : {"normal", "ascending"}) {
    TopkTrial trial({.scores = pattern(name), .width = 131072}, Device::cpu());
    EXPECT_EQ(trial.run_and_check(false, Emulated<512, Kind::cluster, 16>::run), "") << name;
  }
}
#endif

TEST(EmulatedCluster, ARowThatMisleadsEverySample) {
  for (const float bias : {2.0F, -2.0F}) {
    TopkTrial trial(misleading_case(bias), Device::cpu());
    EXPECT_EQ(trial.run_and_check(true, Emulated<512, Kind::cluster, 4>::run), "");
  }
}

}  // namespace
}  // namespace kvferry::test
