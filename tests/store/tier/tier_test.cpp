// A store with a disk tier: saving, promotion, restarts and failing disks.
#include <atomic>
#include <fstream>
#include <thread>

#include "store/client/client.hpp"
#include "store/client/pool_copy_plan.hpp"
#include "store/service/local_service.hpp"
#include "store/tier/disk_tier.hpp"
#include "support/checks.hpp"
#include "support/pages.hpp"
#include "support/scenario.hpp"

namespace kvferry::test {
namespace {

using namespace detail::store;

/// What a page of the default rank takes on disk.
constexpr std::int64_t kFileBytes = 4096;

class DiskStore : public testing::Test {
 protected:
  [[nodiscard]] StoreOptions room_for(std::int64_t pool_pages, std::int64_t disk_pages) const {
    return {.page_tokens = kPageTokens,
            .host_bytes = pool_pages * kPageBytes,
            .disk_path = folder.path(),
            .disk_bytes = disk_pages * kFileBytes};
  }

  [[nodiscard]] std::vector<std::filesystem::path> files() const {
    std::vector<std::filesystem::path> found;
    for (const auto& entry : std::filesystem::directory_iterator(folder.path())) {
      if (entry.path().extension() == ".kvpart") found.push_back(entry.path());
    }
    std::ranges::sort(found);
    return found;
  }

  TemporaryFolder folder;
  Rank source{{.seed = 1}};
  Rank destination{{.seed = 2}};
};

TEST_F(DiskStore, AnyLayoutSurvivesARestart) {
  for (std::uint64_t seed = 0; seed < 100; ++seed) {
    const Scenario scenario = random_scenario(seed, {}, {}, kPageTokens);
    const SpanSelection wanted = selection_of(*detail::Access::data(scenario.target));
    const std::int64_t pages = wanted.tokens.stop / kPageTokens;
    const TemporaryFolder seed_folder;
    StoreOptions options = room_for(8192, 8192);
    options.disk_path = seed_folder.path();
    {
      Store store(options);
      for (const Span& span : scenario.sources) store.put(span, keys_of(seed, pages + 1)).wait();
    }
    if (wanted.spec.planes.empty()) continue;
    Store store(options);
    const Hit hit = store.lookup(wanted.spec, keys_of(seed, pages));
    ASSERT_EQ(hit.tokens, wanted.tokens.stop) << "seed " << seed;
    store.restore(hit, scenario.target).wait();
    ASSERT_EQ(scenario.destination.difference(), "") << "seed " << seed;
  }
}

TEST_F(DiskStore, PagesAreDemotedAndPromoted) {
  Store store(room_for(6, 100));
  for (std::uint64_t request = 0; request < 10; ++request) put(store, source, request, 4);
  for (std::uint64_t request = 0; request < 10; ++request) {
    EXPECT_EQ(restore(store, destination, request, 4), 4);
  }
  EXPECT_EQ(store.stats().demoted_bytes, 40U * kPageBytes);
  EXPECT_GE(store.stats().promoted_bytes, 34U * kPageBytes);
}

TEST_F(DiskStore, ASmallerPoolOrDiskKeepsTheFirstPages) {
  {
    Store store(room_for(8, 100));
    put(store, source, 1, 8);
    store.flush();
    put(store, source, 2, 4);
  }
  Store store(room_for(5, 10));
  EXPECT_EQ(files().size(), 10U);
  EXPECT_EQ(store.peek({&source.cache().spec(), 1}, keys_of(1, 8)), 6 * kPageTokens);
  EXPECT_EQ(restore(store, destination, 1, 8), 5);
  EXPECT_EQ(restore(store, destination, 2, 4), 4);
}

/// Puts a random region of request 1 from a random layout, and notes the region in `cells`, which
/// has for each token a bit for each layer and head.
void put_random_region(Store& store, Random& random, std::vector<int>& cells) {
  const std::int64_t head = random.between(0, 2);
  const std::int64_t size = random.among({1, 1, 2, 3});
  const RankShape shape{
      .planes = {{.heads = head == 2 ? heads(0, 2, 2) : heads(head, head + 1, 2)}},
      .token_shard = {
          .rank = random.between(0, size - 1), .size = size, .run = random.among({1, 3, 8})}};
  Request request{.tokens = range(random.among({0, 0, 3, 12}), random.among({12, 21, 32, 32}))};
  const int layer = static_cast<int>(random.between(0, 3));
  if (layer < 2) request.options.layers = {{layer}};
  Rank rank(shape);
  store.put(rank.hold(request), keys_of(1, 4)).wait();
  const int bits = (head == 2 ? 3 : 1 << head) * (layer < 2 ? 1 << (2 * layer) : 5);
  for (std::int64_t token = request.tokens.start; token < request.tokens.stop; ++token) {
    if (token / shape.token_shard.run % size != shape.token_shard.rank) continue;
    cells.at(static_cast<std::size_t>(token)) |= bits;
  }
}

// Ranks of many layouts put fragments of a request, while other traffic evicts the fragments to the
// disk. The oracle knows only which cells were put.
TEST_F(DiskStore, APageHitsExactlyWhenAllItsCellsWerePut) {
  Rank filler({});
  for (std::uint64_t seed = 0; seed < 60; ++seed) {
    const TemporaryFolder seed_folder;
    StoreOptions options = room_for(64, 10000);
    options.disk_path = seed_folder.path();
    Store store(options);
    Random random(seed);
    std::vector<int> cells(4 * kPageTokens);
    for (std::uint64_t round = 0; round < 25; ++round) {
      put_random_region(store, random, cells);
      for (std::uint64_t other = 0; seed % 2 == 0 && round % 5 == 0 && other < 8; ++other) {
        put(store, filler, 100 + 8 * round + other, 8);
      }
      const auto gap = std::ranges::find_if(cells, [](int have) { return have != 15; });
      Rank reader({.token_shard = {}, .seed = round});
      ASSERT_EQ(restore(store, reader, 1, 4), (gap - cells.begin()) / kPageTokens)
          << "seed " << seed << ", round " << round;
    }
  }
}

TEST_F(DiskStore, TheEndOfAPrefixMakesRoomForItsStart) {
  Store store(room_for(4, 100));
  put(store, source, 1, 4);
  put(store, source, 2, 4);
  EXPECT_EQ(put(store, source, 1, 8).bytes, 4U * kPageBytes);
  EXPECT_EQ(restore(store, destination, 1, 8), 4);
}

TEST_F(DiskStore, LookupsWriteNothingToADiskSmallerThanThePool) {
  Store store(room_for(16, 4));
  for (std::uint64_t request = 0; request < 4; ++request) put(store, source, request, 4);
  store.flush();
  const std::uint64_t written = store.stats().demoted_bytes;
  for (std::uint64_t round = 0; round < 12; ++round) {
    EXPECT_EQ(restore(store, destination, round % 4, 4), 4);
    store.flush();
  }
  EXPECT_EQ(store.stats().demoted_bytes, written);
}

TEST_F(DiskStore, AfterARestartEqualPagesStillMakeOneExtentForEachRank) {
  {
    Store store(room_for(16, 100));
    for (std::int64_t head = 0; head < 2; ++head) {
      Rank rank({.planes = {{.heads = heads(head, head + 1, 2)}}});
      put(store, rank, 1, 8);
    }
  }
  LocalService session(std::make_shared<StoreCore>(room_for(16, 100)));
  const SpanSelection all{.spec = source.cache().spec(), .tokens = pages_of(1, 8).tokens};
  const Hit hit = session.lookup({&all.spec, 1}, keys_of(1, 8), 1000);
  EXPECT_EQ(session.begin_restore(all, hit).extents.size(), 2U);
}

TEST_F(DiskStore, AnyChangedByteIsACountedMiss) {
  const auto fill = [&] {
    Store store(room_for(8, 100));
    put(store, source, 1, 2);
  };
  fill();
  const auto size = static_cast<std::streamoff>(std::filesystem::file_size(files()[0]));
  for (std::streamoff at = 0; at < size; at += at < 200 ? 1 : 97) {
    std::fstream file(files().back(), std::ios::in | std::ios::out | std::ios::binary);
    const int byte = file.seekg(at).get();
    file.seekp(at).put(static_cast<char>(byte ^ 1)).flush();
    {
      Store store(room_for(8, 100));
      ASSERT_EQ(restore(store, destination, 1, 2), 1) << "byte " << at;
      ASSERT_EQ(store.stats().corrupt_parts, 1U) << "byte " << at;
    }
    ASSERT_EQ(files().size(), 1U);
    fill();
  }
}

/// A disk that holds at most `max_records` records, and fails one call in `odds`.
class FaultyDisk final : public Tier {
 public:
  FaultyDisk(const std::string& path, int max_records, std::uint64_t odds,
             detail::Duration after_erase = {})
      : disk_(open_disk_tier(path, kPageTokens)),
        free_(max_records),
        odds_(odds),
        after_erase_(after_erase) {}

  [[nodiscard]] std::uint64_t footprint(std::uint64_t label, std::uint64_t data) const override {
    return disk_->footprint(label, data);
  }
  void scan(const std::function<void(const Record&)>& visit) override { disk_->scan(visit); }
  Record write(std::string_view label, std::span<const std::byte> data) override {
    if (fails()) return {.status = Status::failed};
    if (--free_ >= 0) return disk_->write(label, data);
    ++free_;
    return {.status = Status::full};
  }
  Status read(std::uint64_t id, std::string_view label, std::span<std::byte> data) override {
    if (!fails()) return disk_->read(id, label, data);
    std::ranges::fill(data, std::byte{0xEE});
    return id % 2 == 0 ? Status::failed : Status::transient;
  }
  void erase(std::uint64_t id) override {
    disk_->erase(id);
    ++free_;
    std::this_thread::sleep_for(after_erase_);
  }

 private:
  bool fails() { return mix(++calls_) % odds_ == 0; }

  std::unique_ptr<Tier> disk_;
  std::atomic<int> free_;
  std::uint64_t odds_;
  detail::Duration after_erase_;
  std::atomic<std::uint64_t> calls_{0};
};

/// A client of a given StoreCore. The public Store offers no way to pass in a FaultyDisk.
struct TestClient {
  explicit TestClient(std::shared_ptr<StoreCore> core) : session(std::move(core)) {}

  Handle put(const Span& span, const PageKeys& keys) {
    return start_put(context, thread, detail::Access::data(span), keys, {});
  }

  std::int64_t restore(Rank& rank, std::uint64_t request, std::int64_t pages) {
    const Hit hit = session.lookup({&rank.cache().spec(), 1}, keys_of(request, pages), 1000);
    const std::int64_t found = hit.tokens / kPageTokens;
    const Span span = rank.expect(pages_of(request, found));
    const Handle handle = start_restore(context, thread, detail::Access::data(span), hit, {});
    session.release(hit);
    handle.wait();
    EXPECT_EQ(rank.difference(), "");
    return found;
  }

  LocalService session;
  PoolPinner pinner{session.pool()};
  ClientContext context{.service = &session, .pinner = &pinner, .policy = {}};
  JobThread thread{"test"};
};

// The pause after each erasure lets `flush` and the saver's thread race for the freed room.
TEST_F(DiskStore, AFullDiskReplacesOldPagesWithNewOnes) {
  TestClient client(std::make_shared<StoreCore>(
      room_for(2, 1000),
      std::make_unique<FaultyDisk>(folder.path(), 6, ~0ULL, std::chrono::milliseconds(5))));
  for (std::uint64_t request = 0; request < 10; ++request) {
    client.put(source.hold(pages_of(request, 2)), keys_of(request, 2)).wait();
    while (client.session.flush(2) > 0) {
    }
  }
  EXPECT_EQ(client.session.stats().demoted_bytes, 20U * kPageBytes);
  EXPECT_EQ(client.restore(destination, 0, 2), 0);
  EXPECT_EQ(client.restore(destination, 8, 2), 2);
  EXPECT_GT(client.session.stats().disk_errors, 0U);
}

TEST_F(DiskStore, ThreadsOfManyLayoutsOnAFailingDiskGetNoWrongByte) {
  const auto core = std::make_shared<StoreCore>(
      room_for(24, 90), std::make_unique<FaultyDisk>(folder.path(), 70, 30));
  const std::vector<RankShape> shapes{{},
                                      {.planes = {{.heads = heads(0, 1, 2)}}},
                                      {.planes = {{.heads = heads(1, 2, 2)}}},
                                      {.planes = {{.layers = {1}}}},
                                      {.token_shard = {.rank = 0, .size = 2, .run = 3}},
                                      {.token_shard = {.rank = 1, .size = 2, .run = 3}}};
  std::atomic<std::int64_t> hits{0};
  std::vector<std::jthread> threads;
  threads.reserve(shapes.size());
  for (const RankShape& shape : shapes) {
    threads.emplace_back([&, seed = threads.size()] {
      TestClient client(core);
      Rank from(shape);
      Rank to(shape);
      Random random(seed);
      for (int round = 0; round < 400; ++round) {
        const std::uint64_t request = random.below(12);
        hits += client.restore(to, request, 6);
        const Range tokens = range(random.one_in(4) ? 5 : 0, random.between(5, 48));
        const Handle handle =
            client.put(from.hold({.tokens = tokens, .content = request}), keys_of(request, 6));
        if (random.one_in(5)) handle.cancel();
        EXPECT_TRUE(handle.done_within(Seconds(60)));
      }
    });
  }
  threads.clear();
  while (LocalService(core).flush(100) > 0) {
  }
  const StoreStats stats = core->stats();
  EXPECT_GT(hits, 400);
  EXPECT_GT(stats.promoted_bytes, 0U);
  EXPECT_GT(stats.disk_errors, 0U);
  EXPECT_EQ(stats.leases + stats.moves + stats.clients, 0U);
  EXPECT_LE(stats.disk_bytes_in_use, stats.disk_bytes);
}

}  // namespace
}  // namespace kvferry::test
