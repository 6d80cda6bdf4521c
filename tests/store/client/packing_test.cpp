// Packed pages in the pool.
#include "store/client/pool_copy_plan.hpp"
#include "support/checks.hpp"
#include "support/pages.hpp"
#include "support/scenario.hpp"

namespace kvferry::test {
namespace {

constexpr std::uint64_t kNeverWild = 1ULL << 40U;

/// A page is 40 tiles, and so has two spill slots.
RankShape packable(std::uint64_t seed, std::uint64_t wild_one_in = kNeverWild) {
  return {.planes = {{.dims = {512}, .heads = heads(0, 10, 10), .wild_one_in = wild_one_in}},
          .seed = seed};
}
constexpr std::uint64_t kPlainPageBytes = 40ULL * 4096;
constexpr std::uint64_t kPackedPageBytes = 40ULL * 3136 + 2048;

class PackedStore : public OnEachDevice {};

TEST_P(PackedStore, AnyLayoutRestoresWhatAnyOtherPut) {
  std::uint64_t packed = 0;
  for (std::uint64_t seed = 0; seed < rounds(100); ++seed) {
    const std::int64_t page_tokens = Random(seed).among({16, 32, 48});
    const Scenario scenario =
        random_bf16_scenario(seed, seed % 3 == 0 ? Device::cpu() : device(),
                             seed % 3 == 1 ? Device::cpu() : device(), page_tokens);
    Store store({.page_tokens = page_tokens, .host_bytes = 32 << 20}, {.pack = true});
    const std::int64_t stop = scenario.target.tokens().stop;
    const std::uint64_t written =
        put_all(store, scenario.sources, keys_of(seed, stop / page_tokens + 2));
    const auto wanted = detail::store::selection_of(*detail::Access::data(scenario.target));
    if (wanted.spec.planes.empty()) continue;
    const Hit hit = store.lookup(wanted.spec, keys_of(seed, stop / page_tokens));
    ASSERT_EQ(hit.tokens, stop) << "seed " << seed;
    const Handle restore = store.restore(hit, scenario.target);
    restore.wait();
    packed += restore.stats().packed_bytes;
    ASSERT_EQ(scenario.destination.difference(), "") << "seed " << seed;
    ASSERT_EQ(store.stats().put_bytes, written) << "seed " << seed;
  }
  EXPECT_GT(packed, 0U);
}

TEST_P(PackedStore, APoolHoldsMorePages) {
  Store store({.page_tokens = kPageTokens, .host_bytes = 50 * kPlainPageBytes}, {.pack = true});
  Rank rank(packable(1), device());
  for (std::uint64_t request = 0; request < 8; ++request)
    EXPECT_EQ(put(store, rank, request, 8).packed_bytes, 8 * kPlainPageBytes);
  EXPECT_EQ(store.stats().pages, 64U);
  EXPECT_EQ(store.stats().host_bytes_in_use, 64 * kPackedPageBytes);
  EXPECT_EQ(restore(store, rank, 0, 8), 8);
}

TEST_P(PackedStore, OnlyThePagesThatDoNotFitOrArePartlyFilledStayUnpacked) {
  Store store({.page_tokens = kPageTokens, .host_bytes = 8 * kPlainPageBytes}, {.pack = true});
  Rank source(packable(1), device());
  const Span span = source.hold({.tokens = range(0, 29)});
  // The second page gets random bits, from a rank with the same layout.
  Rank noise(packable(1, 1), device());
  copy(noise.hold({.tokens = range(8, 16)}), source.span({.tokens = range(8, 16)}));
  const Handle handle = store.put(span, keys_of(1, 4));
  handle.wait();
  EXPECT_EQ(handle.stats().bytes, 29 * kPlainPageBytes / 8);
  EXPECT_EQ(handle.stats().packed_bytes, 2 * kPlainPageBytes);
  EXPECT_EQ(store.stats().host_bytes_in_use, 2 * kPackedPageBytes + 2 * kPlainPageBytes);
  EXPECT_EQ(store.stats().abandoned_puts, 0U);

  const Hit hit = store.lookup(source.cache().spec(), keys_of(1, 4));
  ASSERT_EQ(hit.tokens, 24);
  Rank destination(packable(2), device());
  store.restore(hit, destination.span({.tokens = range(3, 21)})).wait();
  Rank witness(packable(2), device());
  copy(source.span({.tokens = range(3, 21)}), witness.span({.tokens = range(3, 21)}));
  EXPECT_TRUE(destination.read() == witness.read());
}

TEST_P(PackedStore, AClientThatDoesNotPackStillRestoresPackedPages) {
  const TemporaryFolder folder;
  const StoreServer server(folder.path() + "/socket",
                           {.page_tokens = kPageTokens, .host_bytes = 8 * kPlainPageBytes});
  Store packs = Store::connect(folder.path() + "/socket", {.pack = true});
  Store plain = Store::connect(folder.path() + "/socket",
                               {.policy = {.method = CopyMethod::dma}, .pack = false});
  Rank source(packable(1), device());
  EXPECT_EQ(put(packs, source, 1, 2).packed_bytes, 2 * kPlainPageBytes);
  const Stats rest = put(plain, source, 1, 5);
  EXPECT_EQ(rest.bytes, 3 * kPlainPageBytes);
  EXPECT_EQ(rest.packed_bytes, 0U);
  Rank destination(packable(2), device());
  EXPECT_EQ(restore(plain, destination, 1, 5), 5);
}

INSTANTIATE_TEST_SUITE_P(On, PackedStore, each_device(), device_name);

}  // namespace
}  // namespace kvferry::test
