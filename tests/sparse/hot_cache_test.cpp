#include "kvferry/hot_cache.hpp"

#include <array>
#include <numeric>

#include "support/checks.hpp"
#include "support/decoding.hpp"
#include "support/rank.hpp"

namespace kvferry::test {
namespace {

using HotCaches = OnEachDevice;
INSTANTIATE_TEST_SUITE_P(, HotCaches, each_device(), device_name);

TEST_P(HotCaches, RandomStepsMatchTheOracle) {
  for (std::uint64_t seed = 0; seed < rounds(100); ++seed) {
    DecodingCase test_case = random_decoding_case(seed);
    test_case.steps = 20;
    ASSERT_EQ(check_decoding(test_case, device()), "");
  }
}

TEST_P(HotCaches, AtRealSizesAndAtTheLimits) {
  for (const DecodingCase& test_case : std::vector<DecodingCase>{
           {.seed = 1, .slots = 4096, .k = 2048, .next_n = 1, .seats = 2, .steps = 8},
           {.seed = 2, .slots = 4097, .k = 1000, .next_n = 4, .seats = 2, .steps = 4},
           {.seed = 3, .slots = 16384, .k = 2048, .next_n = 6, .seats = 1, .steps = 4},
           {.seed = 6, .slots = 2048, .k = 2048, .next_n = 1, .seats = 48, .steps = 2},
           {.seed = 4, .slots = 8, .k = 4, .next_n = 1, .seats = 1500, .steps = 2}}) {
    EXPECT_EQ(check_decoding(test_case, device()), "");
  }
}

using HotCacheGpu = NeedsGpu;

TEST_F(HotCacheGpu, LargeSizesFitTheSharedMemoryOfAnL4OrAreRefused) {
  const auto on_an_l4 = [](std::uint32_t slots, std::uint32_t wanted) {
    return detail::sparse::gpu_backend(0, slots, wanted, 99U << 10U);
  };
  const DecodingCase test_case{
      .seed = 5, .slots = 14336, .k = 2048, .next_n = 2, .seats = 1, .steps = 4};
  EXPECT_EQ(check_decoding(test_case, Device::gpu(), on_an_l4(14336, 4096)), "");
  const auto error = error_of([&] { on_an_l4(16384, 4096); });
  EXPECT_TRUE(is_error(error, ErrorCode::invalid_argument, {"shared memory", "101376 B"}));
}

/// A request of 64 tokens, and two seats of 8 slots.
class SmallHotCache : public testing::Test {
 protected:
  static HotCacheOptions options() { return {.slots = 8, .k = 4}; }

  static Cache over(
      std::vector<std::int32_t>& memory,
      const std::function<void(Plane&)>& change = [](Plane&) {}) {
    Plane plane{.name = "latent", .axes = "block dim", .replicated = true};
    const std::int64_t rows = std::ssize(memory) / 2;
    for (const int layer : {0, 1}) {
      plane.layers[layer] = {.data = memory.data() + layer * rows,
                             .dtype = {.name = "int32", .bytes = 4},
                             .shape = {rows, 1}};
    }
    change(plane);
    return Cache({plane});
  }

  void SetUp() override {
    std::iota(host_.begin(), host_.end(), 1000);
    std::iota(table_.rbegin(), table_.rend(), 0);
  }

  [[nodiscard]] Batch batch() const {
    return {.lengths = {&length_, 1}, .block_table = {table_.data(), 1, 64}};
  }

  std::vector<std::int32_t> host_ = std::vector<std::int32_t>(128);
  std::vector<std::int32_t> hot_ = std::vector<std::int32_t>(32);
  std::array<std::int32_t, 64> table_{};
  std::int32_t length_ = 64;
  std::array<std::int32_t, 4> indices_{5, -1, 64, 5};
  std::array<std::int32_t, 4> out_{};
};

TEST_F(SmallHotCache, FetchesWritesAndInvalidates) {
  HotCacheOptions shared = options();
  shared.shared = {{0, 1}};
  const HotCache cache(over(host_), over(hot_), shared);
  EXPECT_EQ(cache.seats(), 2);
  cache.fetch(0, {indices_.data(), 1, 4}, batch(), out_.data());
  EXPECT_EQ(out_, (std::array{0, -1, -1, 0}));
  EXPECT_EQ(hot_[0], 1000 + 58);
  EXPECT_EQ(hot_[16], 1064 + 58);

  std::int32_t fresh = 7;
  length_ = 6;
  cache.write(
      1, {{"latent", {.data = &fresh, .dtype = {.name = "int32", .bytes = 4}, .shape = {1, 1}}}},
      batch());
  EXPECT_EQ(host_[64 + 58], 7);
  EXPECT_EQ(hot_[16], 7);

  for (const std::int64_t start : {6, 5}) {
    cache.invalidate(0, start);
    cache.fetch(0, {indices_.data(), 1, 4}, batch(), out_.data());
  }
  const HotStats stats = cache.stats();
  EXPECT_EQ(std::tuple(stats.hits, stats.misses, stats.out_of_range), std::tuple(1, 2, 3));
}

TEST_F(SmallHotCache, WhatCannotWorkIsRefusedAtConstruction) {
  const auto with = [&](const HotCacheOptions& chosen) {
    return [this, chosen] { HotCache(over(host_), over(hot_), chosen); };
  };
  EXPECT_TRUE(refused(with({.slots = 7, .k = 4, .next_n = 2}), {"slots is 7", "= 8", "at least"}));
  EXPECT_TRUE(refused(with({.slots = 17, .k = 4}), {"16 rows", "17"}));
  EXPECT_TRUE(refused(with({.slots = 16385, .k = 4}), {"slots", "16384"}));
  EXPECT_TRUE(refused(with({.slots = 16384, .k = 4096, .next_n = 4}), {"k * next_n", "12288"}));
  EXPECT_TRUE(refused(with({.slots = 8, .k = 4, .shared = {{0, 2}}}), {"layer 2"}));
  EXPECT_TRUE(refused(with({.slots = 8, .k = 4, .shared = {{0, 1}, {1}}}), {"layer 1 twice"}));
  EXPECT_TRUE(refused([&] { HotCache(over(host_), over(host_), options()); }, {"same memory"}));

  const auto changed = [&](const std::function<void(Plane&)>& change) {
    return [this, change] { HotCache(over(host_), over(hot_, change), options()); };
  };
  EXPECT_TRUE(mismatched(changed([](Plane& plane) { plane.name = "other"; }), {"'other'"}));
  EXPECT_TRUE(mismatched(changed([](Plane& plane) { plane.format = "fp8"; }), {"format"}));
  EXPECT_TRUE(
      mismatched(changed([](Plane& plane) { plane.layers[9] = plane.layers.extract(1).mapped(); }),
                 {"layer 9"}));
  EXPECT_TRUE(refused(changed([](Plane& plane) { plane.state = true; }), {"state"}));
  EXPECT_TRUE(
      refused(changed([](Plane& plane) { plane.layers[0].read_only = true; }), {"read-only"}));
}

TEST_F(SmallHotCache, ABadCallIsRefusedAndChangesNothing) {
  const HotCache cache(over(host_), over(hot_), {.slots = 8, .k = 2, .shared = {{0, 1}}});
  const auto fetch = [&](int layer, Integers indices, std::int32_t* out) {
    return [=, this] { cache.fetch(layer, indices, batch(), out); };
  };
  EXPECT_TRUE(refused(fetch(2, {indices_.data(), 1, 2}, out_.data()), {"no layer 2"}));
  EXPECT_TRUE(refused(fetch(1, {indices_.data(), 1, 2}, out_.data()), {"selection of layer 0"}));
  EXPECT_TRUE(refused(fetch(0, {indices_.data(), 2, 2}, out_.data()), {"2 x 2", "= 2"}));
  EXPECT_TRUE(refused(fetch(0, {indices_.data(), 1, 2}, &indices_[1]), {"overlaps indices"}));
  EXPECT_TRUE(refused(fetch(0, {indices_.data(), 1, 2}, table_.data()), {"overlaps block_table"}));
  const Array wide{.data = out_.data(), .dtype = {.name = "int32", .bytes = 4}, .shape = {1, 2}};
  EXPECT_TRUE(refused([&] { cache.write(0, {{"latent", wide}}, batch()); }, {"latent", "[1, 2]"}));
  EXPECT_TRUE(refused([&] { cache.write(0, {}, batch()); }, {"lacks plane 'latent'"}));
  EXPECT_TRUE(refused([&] { cache.invalidate(2); }, {"seat is 2", "0 to 1"}));
  EXPECT_EQ(std::ranges::count(hot_, 0), 32);
  EXPECT_EQ(cache.stats().misses, 0U);
}

using GpuHotCache = NeedsGpu;

TEST_F(GpuHotCache, HostMemoryThatIsNotPinnedIsRefusedWithTheRemedy) {
  const Rank host(bulky(1));
  const Rank hot(bulky(2), Device::gpu());
  EXPECT_TRUE(refused([&] { HotCache(host.cache(), hot.cache(), {.slots = 8, .k = 4}); },
                      {"cuda:0 cannot read layer 0", "pin_memory=True"}));
}

}  // namespace
}  // namespace kvferry::test
