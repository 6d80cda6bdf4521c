// Puts, lookups, restores and eviction in a store without a disk tier.
#include <algorithm>
#include <list>
#include <numeric>
#include <ranges>
#include <thread>

#include "store/client/pool_copy_plan.hpp"
#include "store/service/local_service.hpp"
#include "support/checks.hpp"
#include "support/pages.hpp"
#include "support/scenario.hpp"

namespace kvferry::test {
namespace {

using namespace detail::store;

StoreOptions room_for(std::int64_t pages) {
  return {.page_tokens = kPageTokens, .host_bytes = pages * kPageBytes};
}

std::int64_t peek(const Store& store, const Rank& rank, std::uint64_t request, std::int64_t pages) {
  return store.peek({&rank.cache().spec(), 1}, keys_of(request, pages)) / kPageTokens;
}

class StoreOnDevice : public OnEachDevice {};

TEST_P(StoreOnDevice, AnyLayoutRestoresWhatAnyOtherPut) {
  for (std::uint64_t seed = 0; seed < rounds(400); ++seed) {
    const std::int64_t page_tokens = Random(seed).among({4, 8, 12, 32});
    const Scenario scenario = random_scenario(seed, device(), device(), page_tokens);
    Store store({.page_tokens = page_tokens, .host_bytes = 8 << 20},
                {.policy = {.method = seed % 4 == 3 ? CopyMethod::dma : CopyMethod::automatic}});
    const std::int64_t stop = scenario.target.tokens().stop;
    const std::uint64_t written =
        put_all(store, scenario.sources, keys_of(seed, stop / page_tokens + 2));
    const SpanSelection wanted = selection_of(*detail::Access::data(scenario.target));
    if (wanted.spec.planes.empty()) continue;
    const Hit hit = store.lookup(wanted.spec, keys_of(seed, stop / page_tokens));
    ASSERT_EQ(hit.tokens, stop) << "seed " << seed;
    store.restore(hit, scenario.target).wait();
    ASSERT_EQ(scenario.destination.difference(), "") << "seed " << seed;
    ASSERT_EQ(store.stats().put_bytes, written) << "seed " << seed;
    ASSERT_EQ(store.stats().restored_bytes, scenario.destination.cell_bytes()) << "seed " << seed;
  }
}

TEST_P(StoreOnDevice, PagesOfOnePrefixMayComeFromDifferentLayouts) {
  Store store(room_for(8));
  Rank left({.planes = {{.heads = heads(0, 1, 2)}}, .seed = 1}, device());
  Rank right({.planes = {{.heads = heads(1, 2, 2)}}, .seed = 2}, device());
  Rank whole({.seed = 3}, device());
  Rank destination({.seed = 4}, device());
  put(store, left, 1, 5);
  EXPECT_EQ(peek(store, left, 1, 8), 5);
  EXPECT_EQ(peek(store, whole, 1, 8), 0);
  put(store, right, 1, 2);
  EXPECT_EQ(peek(store, whole, 1, 8), 2);
  EXPECT_EQ(put(store, whole, 1, 8).bytes, 9U * kPageBytes / 2);
  EXPECT_EQ(restore(store, destination, 1, 8), 8);
}

TEST_P(StoreOnDevice, TheFirstWriterOfACellWins) {
  Store store(room_for(8));
  Rank rank({}, device());
  store.put(rank.hold({.tokens = range(0, 5)}), keys_of(1, 2)).wait();
  EXPECT_EQ(peek(store, rank, 1, 2), 0);
  store.put(rank.hold({.tokens = range(2, 16), .content = 2}), keys_of(1, 2)).wait();
  EXPECT_EQ(put(store, rank, 1, 2).bytes, 0U);
  Rank destination({.seed = 1}, device());
  destination.expect({.tokens = range(0, 16), .content = 2});
  destination.expect({.tokens = range(0, 5)});
  const Hit hit = store.lookup(rank.cache().spec(), keys_of(1, 2));
  store.restore(hit, destination.span({.tokens = range(0, 16)})).wait();
  EXPECT_EQ(destination.difference(), "");
}

TEST_P(StoreOnDevice, ALayerIsDoneOnlyWithAllItsPlanes) {
  // Large enough that early layers finish well before the end: 24 layers, 1 MiB each in two planes.
  const DType wide{.name = "void1024", .bytes = 1024};
  RankShape shape{.planes = {{.layers = {}, .dtype = wide, .dims = {1}},
                             {.name = "index", .layers = {}, .dtype = wide, .dims = {1}}},
                  .tokens = 512};
  for (int layer = 0; layer < 24; ++layer) {
    for (PlaneShape& plane : shape.planes) plane.layers.push_back(layer);
  }
  Store store({.page_tokens = kPageTokens, .host_bytes = 48 << 20}, {.policy = {.max_sms = 2}});
  Rank source(shape, device());
  put(store, source, 1, 64);
  const Hit hit = store.lookup(source.cache().spec(), keys_of(1, 64));
  Rank destination(shape, device());
  Rank witness(shape, device());
  const Handle handle = store.restore(hit, destination.span(pages_of(1, 64)));
  witness.expect(pages_of(1, 64));
  for (int layer = 0; layer < 24; ++layer) {
    Request one = pages_of(1, 64);
    one.options.layers = {{layer}};
    handle.wait_layer(layer);
    EXPECT_GE(handle.progress().value_or(-1), device().is_gpu() ? 0 : (layer + 1) / 24.0);
    copy(destination.span(one), witness.span(one));
  }
  EXPECT_EQ(witness.difference(), "");
  handle.wait();
  EXPECT_TRUE(handle.layer_done(23));
  EXPECT_EQ(handle.progress(), 1);
}

INSTANTIATE_TEST_SUITE_P(On, StoreOnDevice, each_device(), device_name);

TEST(Store, StepsFinishEachLayerInAllPlanesFirst) {
  Rank rank({.planes = {{.layers = {0, 1, 2}}, {.name = "index", .layers = {1, 2}}}});
  const auto span = detail::Access::data(rank.hold(pages_of(1, 2)));
  LocalService session(std::make_shared<StoreCore>(room_for(8)));
  const PoolGrant grant = session.begin_put(selection_of(*span), keys_of(1, 2));
  const auto plan =
      plan_pool_copy(OperationKind::put, *span, grant.extents, session.pool(), kPageTokens).plan;
  std::vector<std::pair<std::uint32_t, std::uint32_t>> order;
  for (const detail::PlanStep& step : plan.steps())
    order.emplace_back(step.piece, step.layers_done);
  EXPECT_EQ(order, (decltype(order){{0, 1}, {0, 0}, {1, 2}, {0, 0}, {1, 3}}));
}

TEST(Store, AHitEndsAtTheLastPageWithStateAndWindow) {
  const RankShape shape{.planes = {{},
                                   {.name = "window", .window = 11, .group = "window"},
                                   {.name = "ssm", .rows = 1, .state = true, .group = "ssm"}}};
  Store store(room_for(32));
  Rank rank(shape);
  Rank destination(shape);
  store.put(rank.hold({.tokens = range(0, 30)}), keys_of(1, 3)).wait();
  EXPECT_EQ(peek(store, rank, 1, 3), 0);
  put(store, rank, 1, 2);
  put(store, rank, 1, 5);
  EXPECT_EQ(restore(store, destination, 1, 1), 0);
  EXPECT_EQ(restore(store, destination, 1, 4), 2);
  EXPECT_EQ(restore(store, destination, 1, 8), 5);

  const Hit hit = store.lookup(rank.cache().spec(), keys_of(1, 5));
  for (const std::int64_t stop : {32, 39}) {
    EXPECT_TRUE(mismatched(
        [&] { store.restore(hit, destination.span({.tokens = range(0, stop)})); }, {"state"}));
  }
}

TEST(Store, ALeaseKeepsItsPagesUntilItEnds) {
  Store store(room_for(4));
  Rank rank({});
  put(store, rank, 1, 3);
  const Hit hit = store.lookup(rank.cache().spec(), keys_of(1, 3));
  const Stats truncated = put(store, rank, 2, 4);
  EXPECT_EQ(truncated.bytes, 1U * kPageBytes);
  EXPECT_EQ(truncated.reason, "there was no room for the last 3 pages");
  store.restore(hit, rank.expect(pages_of(1, 3))).wait();
  EXPECT_EQ(rank.difference(), "");
  store.release(hit);
  EXPECT_TRUE(is_error(error_of([&] { store.restore(hit, rank.span(pages_of(1, 3))); }),
                       ErrorCode::timeout, {"released"}));

  store.lookup(rank.cache().spec(), keys_of(1, 3), Seconds(1e-6));
  std::this_thread::sleep_for(std::chrono::milliseconds(1));
  put(store, rank, 2, 4);
  EXPECT_EQ(restore(store, rank, 2, 4), 4);
  EXPECT_EQ(store.stats().expired_leases, 1U);
}

TEST(Store, AnUnfinishedPutIsInvisibleAndEndsWithItsClient) {
  StoreOptions options = room_for(8);
  for (const bool long_timeout : {true, false}) {
    options.put_timeout = Seconds(long_timeout ? 1000 : 0);
    const auto core = std::make_shared<StoreCore>(options);
    const Rank rank({});
    const SpanSelection selection = selection_of(*detail::Access::data(rank.span(pages_of(1, 2))));
    LocalService other(core);
    {
      LocalService stalled(core);
      EXPECT_EQ(stalled.begin_put(selection, keys_of(1, 2)).extents.size(), 1U);
      EXPECT_EQ(other.peek({&selection.spec, 1}, keys_of(1, 2)), 0);
      const PoolGrant second = other.begin_put(selection, keys_of(1, 2));
      EXPECT_EQ(second.extents.size(), long_timeout ? 0U : 1U);
      other.finish(second.ticket, {.copied = true});
    }
    EXPECT_EQ(other.peek({&selection.spec, 1}, keys_of(1, 2)), long_timeout ? 0 : 16);
    EXPECT_EQ(other.stats().host_bytes_in_use, long_timeout ? 0U : 2U * kPageBytes);
    EXPECT_EQ(other.stats().abandoned_puts, 1U);
  }
}

// The requests share prefixes, in a tree. The oracle is a list of pages in the order of use.
TEST(Store, HitsMatchAnLruModelUnderLongTraffic) {
  constexpr std::size_t kCapacity = 50;
  Store store(room_for(kCapacity));
  const Rank rank({});
  Random random(0);
  std::list<std::string> resident;
  for (int request = 0; request < 5000; ++request) {
    std::vector<std::string> names(1 + random.below(8));
    PageKeys keys;
    for (std::string path; std::string& name : names) {
      keys.push_back(name = path += static_cast<char>('a' + random.below(1 + random.below(4))));
    }
    const auto missing = std::ranges::find_if(
        names, [&](const std::string& name) { return std::ranges::count(resident, name) == 0; });
    const Hit hit = store.lookup(rank.cache().spec(), keys);
    ASSERT_EQ(hit.tokens, (missing - names.begin()) * kPageTokens) << "request " << request;
    store.release(hit);
    store.put(rank.span({.tokens = range(hit.tokens, std::ssize(names) * kPageTokens)}), keys)
        .wait();
    for (const std::string& name : std::views::reverse(names)) {
      resident.remove(name);
      resident.push_front(name);
    }
    while (resident.size() > kCapacity) resident.pop_back();
  }
  const StoreStats stats = store.stats();
  EXPECT_EQ(stats.pages, kCapacity);
  EXPECT_EQ(stats.leases + stats.moves + stats.dropped_pages, 0U);
}

TEST(Store, AKeyAtAnotherPositionIsAnotherPage) {
  Store store(room_for(4));
  Rank source({});
  Rank destination({});
  PageKeys keys;
  for (int page = 0; page < 3; ++page) keys.push_back("same");
  store.put(source.hold(pages_of(1, 2)), keys).wait();
  const Hit hit = store.lookup(source.cache().spec(), keys);
  ASSERT_EQ(hit.tokens, 2 * kPageTokens);
  store.restore(hit, destination.expect(pages_of(1, 2))).wait();
  EXPECT_EQ(destination.difference(), "");
}

TEST(Store, ALargePartIsSplitIntoGapsInsteadOfEmptyingThePool) {
  Store store(room_for(1024));
  Rank small({});
  for (std::uint64_t request = 0; request < 1024; ++request) put(store, small, request, 1);
  std::vector<std::uint64_t> order(1024);
  std::iota(order.begin(), order.end(), 0);
  Random(0).shuffle(order);
  for (const std::uint64_t request : order) restore(store, small, request, 1);
  RankShape shape{.planes = {{.layers = std::vector<int>(32)}}};
  std::iota(shape.planes[0].layers.begin(), shape.planes[0].layers.end(), 0);
  Rank large(shape);
  Rank destination(shape);
  put(store, large, 5000, 2);
  EXPECT_LE(store.stats().evicted_pages, 5U * 16);
  EXPECT_EQ(restore(store, destination, 5000, 2), 2);
}

TEST(Store, PeekDoesNotChangeTheEvictionOrder) {
  Store store(room_for(4));
  Rank rank({});
  put(store, rank, 1, 2);
  put(store, rank, 2, 2);
  EXPECT_EQ(peek(store, rank, 1, 2), 2);
  put(store, rank, 3, 1);
  EXPECT_EQ(peek(store, rank, 1, 2), 1);
  EXPECT_EQ(store.stats().lookups, 0U);
}

}  // namespace
}  // namespace kvferry::test
