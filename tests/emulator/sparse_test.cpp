// The hot cache's kernels, on the CPU.
#include <gtest/gtest.h>

#include "support/decoding.hpp"

// Defined only after the headers shared with the library, which must compile as they do there.
#define __CUDA_ARCH__ 900  // NOLINT
#include "sparse/cuda/gather.cuh"
#include "sparse/cuda/resolve.cuh"
#include "sparse/cuda/update.cuh"

namespace kvferry::test {
namespace {

using namespace detail::sparse;

constexpr std::uint32_t kFewBlocks = 2;

template <typename Thread>
void run_grid(std::uint32_t blocks, std::uint32_t threads, std::size_t shared_bytes,
              const Thread& thread) {
  const std::span<const std::byte> anywhere(static_cast<const std::byte*>(nullptr), 1ULL << 56U);
  for (std::uint32_t block = 0; block < blocks; ++block) {
    emulator::run(
        {.number = block, .threads = threads, .shared_bytes = shared_bytes, .readable = anywhere},
        [&] { thread(emulator::shared(0)); });
  }
}

template <bool Compact, std::uint32_t GatherBlocks>
void fetch(const FetchCall& call, Device /*device*/, Stream /*stream*/) {
  with_resolver(
      call.slots, call.dense, Compact, [&]<typename Resolver>(std::type_identity<Resolver>) {
        run_grid(call.requests, kResolveThreads, Resolver::shared_bytes(call.slots, call.wanted()),
                 [&](std::byte* shared) { Resolver(call, shared).run(); });
      });
  run_grid(GatherBlocks * call.selection.target_count, kGatherThreads, sizeof(GatherShared),
           [&](std::byte* shared) {
             gather_misses(call, GatherBlocks, *reinterpret_cast<GatherShared*>(shared));
           });
}

void write(const WriteCall& call, Device /*device*/, Stream /*stream*/) {
  run_grid(
      call.requests * call.next_n.value * call.plane_count, kUpdateThreads, 4,
      [&](std::byte* shared) { write_through(call, *reinterpret_cast<std::uint32_t*>(shared)); });
}

void invalidate(const InvalidateCall& call, Device /*device*/, Stream /*stream*/) {
  run_grid(kFewBlocks, kUpdateThreads, 0, [&](std::byte*) { invalidate_seats(call, kFewBlocks); });
}

template <bool Compact = false, std::uint32_t GatherBlocks = kFewBlocks>
std::string check_emulated(const DecodingCase& test_case) {
  return check_decoding(
      test_case, Device::cpu(),
      Backend{.fetch = fetch<Compact, GatherBlocks>, .write = write, .invalidate = invalidate});
}

TEST(EmulatedHotCache, RandomStepsMatchTheOracle) {
  for (std::uint64_t seed = 0; seed < 6; ++seed) {
    DecodingCase test_case = random_decoding_case(seed);
    test_case.steps = 5;
    EXPECT_EQ(check_emulated(test_case), "");
  }
}

TEST(EmulatedHotCache, AThreadHasSeveralSlotsAndIndices) {
  EXPECT_EQ(
      check_emulated({.seed = 1, .slots = 5001, .k = 1300, .next_n = 2, .seats = 1, .steps = 6}),
      "");
  EXPECT_EQ(
      check_emulated({.seed = 2, .slots = 8193, .k = 2100, .next_n = 1, .seats = 1, .steps = 3}),
      "");
}

TEST(EmulatedHotCache, ABlockGathersMoreMissesThanItSortsAtOnce) {
  EXPECT_EQ(
      check_emulated({.seed = 8, .slots = 4096, .k = 4096, .next_n = 1, .seats = 8, .steps = 1}),
      "");
}

TEST(EmulatedHotCache, ManyMissesLeaveSomeBlocksIdle) {
  const DecodingCase many{.seed = 6, .slots = 4096, .k = 4096, .next_n = 1, .seats = 8, .steps = 1};
  EXPECT_EQ((check_emulated<false, 9>(many)), "");
}

TEST(EmulatedHotCache, TheCompactResolverMatchesTheOracle) {
  EXPECT_EQ(check_emulated<true>(
                {.seed = 3, .slots = 4095, .k = 2048, .next_n = 1, .seats = 1, .steps = 3}),
            "");
}

}  // namespace
}  // namespace kvferry::test
