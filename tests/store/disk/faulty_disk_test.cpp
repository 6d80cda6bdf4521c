// A store whose disk fails, fills up or hangs.
#include <atomic>
#include <future>
#include <thread>

#include "store/client/client.hpp"
#include "store/disk/disk_tier.hpp"
#include "store/service/local_service.hpp"
#include "support/checks.hpp"
#include "support/gate.hpp"
#include "support/pages.hpp"
#include "support/random.hpp"

namespace kvferry::test {
namespace {

using namespace detail::store;

/// A disk that holds at most `max_records` records, and fails one object in `odds`.
class FaultyDisk final : public LocalTier {
 public:
  FaultyDisk(const std::string& path, int max_records, std::uint64_t odds)
      : disk_(open_disk_tier(path, kPageTokens)), free_(max_records), odds_(odds) {}

  [[nodiscard]] std::uint64_t footprint(std::uint64_t label, std::uint64_t data) const override {
    return disk_->footprint(label, data);
  }
  std::uint64_t scan(const std::function<void(const ScannedRecord&)>& visit) override {
    return disk_->scan(visit);
  }
  void note_use(std::span<const std::uint64_t> ids) override { disk_->note_use(ids); }
  std::uint64_t erase(std::span<const std::uint64_t> ids) override {
    free_ += static_cast<int>(ids.size());
    return disk_->erase(ids);
  }

  void write(std::span<TierObject> objects, detail::Time deadline) override {
    for (TierObject& object : objects) {
      writes.pass();
      object.status = free_ > 0 ? TierStatus::unreachable : TierStatus::full;
      if (free_ > 0 && !fails()) disk_->write({&object, 1}, deadline);
      if (object.status == TierStatus::ok) --free_;
    }
  }

  void read(std::span<TierObject> objects, detail::Time deadline) override {
    for (TierObject& object : objects) {
      if (object.label.find("7/2") != std::string::npos) third_page_of_7.pass();
      disk_->read({&object, 1}, deadline);
      if (!fails()) continue;
      std::ranges::fill(object.data, std::byte{0xEE});
      object.status = calls_ % 2 == 0 ? TierStatus::missing : TierStatus::unreachable;
    }
  }

  Gate writes;
  Gate third_page_of_7;

 private:
  bool fails() { return mix(++calls_) % odds_ == 0; }

  std::unique_ptr<LocalTier> disk_;
  int free_;
  std::uint64_t odds_;
  std::atomic<std::uint64_t> calls_{0};
};

/// A client of a given StoreCore. The public Store offers no way to pass in a FaultyDisk.
struct TestClient {
  explicit TestClient(std::shared_ptr<StoreCore> core) : session(std::move(core)) {}

  Handle put(const Span& span, const PageKeys& keys) {
    return start_put(context, thread, detail::Access::data(span), keys, {});
  }

  void put(std::uint64_t request, std::int64_t pages) {
    put(source.hold(pages_of(request, pages)), keys_of(request, pages)).wait();
  }

  std::int64_t restore(Rank& rank, std::uint64_t request, std::int64_t pages,
                       double timeout = 600) {
    const Hit hit =
        session.lookup({&rank.cache().spec(), 1}, keys_of(request, pages), 1000, timeout);
    const std::int64_t found = hit.tokens / kPageTokens;
    const Span span = rank.expect(pages_of(request, found));
    const Handle handle = start_restore(context, thread, detail::Access::data(span), hit, {});
    session.release(hit);
    handle.wait();
    EXPECT_EQ(rank.difference(), "");
    return found;
  }

  void flush() {
    for (std::uint64_t mark = session.flush(0); mark != 0;) mark = session.flush(mark);
  }

  Rank source{{.seed = 1}};
  LocalService session;
  PoolPinner pinner{session.pool()};
  ClientContext context{.service = &session, .pinner = &pinner, .policy = {}};
  JobThread thread{"test"};
};

class FaultyDiskStore : public testing::Test {
 protected:
  static constexpr std::uint64_t kNoFailure = ~0ULL;

  std::shared_ptr<StoreCore> open(std::int64_t pool_pages, std::int64_t disk_pages,
                                  int max_records = 1 << 20, std::uint64_t odds = kNoFailure) {
    auto made = std::make_unique<FaultyDisk>(folder.path(), max_records, odds);
    disk = made.get();
    return std::make_shared<StoreCore>(StoreOptions{.page_tokens = kPageTokens,
                                                    .host_bytes = pool_pages * kPageBytes,
                                                    .disk_bytes = disk_pages * 4096},
                                       std::move(made));
  }

  TemporaryFolder folder;
  FaultyDisk* disk = nullptr;
  Rank destination{{.seed = 2}};
};

TEST_F(FaultyDiskStore, PutsAndHitsGoOnWhileTheDiskHangs) {
  TestClient client(open(16, 1000));
  disk->writes.shut();
  client.put(0, 1);
  disk->writes.await_caller();
  for (std::uint64_t request = 1; request <= 20; ++request) {
    client.put(request, 5);
    EXPECT_EQ(client.restore(destination, request, 5), 5);
  }
  EXPECT_EQ(client.session.stats().unsaved_pages, 85U);
  EXPECT_NE(client.session.flush(0), 0U);
  disk->writes.open();
  client.flush();
  EXPECT_EQ(client.session.stats().demoted_bytes, 16U * kPageBytes);
}

TEST_F(FaultyDiskStore, APutAddsRowsToAPartThatIsBeingSaved) {
  const auto share = [](std::int64_t rank) {
    return RankShape{.token_shard = {.rank = rank, .size = 2, .run = 1}};
  };
  {
    TestClient client(open(4, 1000));
    disk->writes.shut();
    for (std::int64_t rank = 0; rank < 2; ++rank) {
      Rank from(share(rank));
      client.put(from.hold(pages_of(1, 1)), keys_of(1, 1)).wait();
      disk->writes.await_caller();
    }
    EXPECT_EQ(client.session.stats().host_bytes_in_use, static_cast<std::uint64_t>(kPageBytes));
    disk->writes.open();
  }
  TestClient client(open(4, 1000));
  EXPECT_EQ(client.restore(destination, 1, 1), 1);
  EXPECT_EQ(client.session.stats().disk_bytes_in_use, 4096U);
}

TEST_F(FaultyDiskStore, AHangingReadHoldsUpOnlyItsOwnPagesAndOnlyUntilTheDeadline) {
  {
    TestClient client(open(16, 1000));
    client.put(7, 4);
    client.put(8, 4);
  }
  const auto core = open(16, 1000);
  TestClient patient(core);
  TestClient other(core);
  ASSERT_EQ(other.restore(destination, 7, 2), 2);
  disk->third_page_of_7.shut();
  Rank its_rank({});
  auto waiting = std::async(std::launch::async, [&] { return patient.restore(its_rank, 7, 4); });
  disk->third_page_of_7.await_caller();
  EXPECT_EQ(other.restore(destination, 8, 4), 4);
  EXPECT_EQ(other.restore(destination, 7, 4, 0.01), 2);
  EXPECT_EQ(core->stats().late_lookups, 1U);
  disk->third_page_of_7.open();
  EXPECT_EQ(waiting.get(), 4);
  EXPECT_EQ(core->stats().promoted_bytes, 8U * kPageBytes);
}

TEST_F(FaultyDiskStore, AReadThatOutlastsItsLookupAndAPurgeLeavesNothing) {
  TestClient(open(16, 1000)).put(7, 4);
  const auto core = open(16, 1000);
  TestClient client(core);
  disk->third_page_of_7.shut();
  EXPECT_LE(client.restore(destination, 7, 4, 0.5), 2);
  client.session.purge(destination.cache().spec().model);
  disk->third_page_of_7.open();
  while (core->stats().pages > 0) std::this_thread::yield();
  EXPECT_EQ(core->stats().host_bytes_in_use + core->stats().disk_bytes_in_use, 0U);
}

TEST_F(FaultyDiskStore, PagesThatWereComputedAgainNeedNoDisk) {
  TestClient(open(16, 1000)).put(7, 4);
  TestClient client(open(16, 1000));
  disk->third_page_of_7.shut();
  EXPECT_LE(client.restore(destination, 7, 4, 0.05), 2);
  client.put(7, 4);
  EXPECT_EQ(client.restore(destination, 7, 4, 0), 4);
  disk->third_page_of_7.open();
}

TEST_F(FaultyDiskStore, APurgeTakesEffectWhileTheDiskHangs) {
  TestClient client(open(16, 1000));
  disk->writes.shut();
  client.put(1, 4);
  disk->writes.await_caller();
  client.session.purge(destination.cache().spec().model);
  EXPECT_EQ(client.session.await_purges(), PurgeProgress::running);
  EXPECT_EQ(client.restore(destination, 1, 4), 0);
  disk->writes.open();
  while (client.session.await_purges() != PurgeProgress::done) std::this_thread::yield();
  EXPECT_EQ(client.session.stats().disk_bytes_in_use, 0U);
}

TEST_F(FaultyDiskStore, AFullDiskReplacesOldPagesWithNewOnes) {
  TestClient client(open(2, 1000, 6));
  for (std::uint64_t request = 0; request < 10; ++request) {
    client.put(request, 2);
    client.flush();
  }
  EXPECT_EQ(client.session.stats().demoted_bytes, 20U * kPageBytes);
  EXPECT_EQ(client.restore(destination, 0, 2), 0);
  EXPECT_EQ(client.restore(destination, 8, 2), 2);
  EXPECT_GT(client.session.stats().disk_errors, 0U);
}

TEST_F(FaultyDiskStore, ThreadsOfManyLayoutsGetNoWrongByte) {
  const auto core = open(24, 90, 70, 30);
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
        hits += client.restore(to, request, 6, random.one_in(8) ? 1e-4 : 600);
        const Range tokens = range(random.one_in(4) ? 5 : 0, random.between(5, 48));
        const Handle handle =
            client.put(from.hold({.tokens = tokens, .content = request}), keys_of(request, 6));
        if (random.one_in(10)) client.flush();
        if (random.one_in(5)) handle.cancel();
        EXPECT_TRUE(handle.done_within(Seconds(60)));
      }
    });
  }
  threads.clear();
  TestClient(core).flush();
  const StoreStats stats = core->stats();
  EXPECT_GT(hits, 400);
  EXPECT_GT(stats.promoted_bytes, 0U);
  EXPECT_GT(stats.disk_errors, 0U);
  EXPECT_EQ(stats.leases + stats.moves + stats.clients, 0U);
  EXPECT_LE(stats.disk_bytes_in_use, stats.disk_bytes);
}

}  // namespace
}  // namespace kvferry::test
