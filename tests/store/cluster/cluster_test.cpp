// Stores that share a cluster, which here is a map in memory that a test can harm.
#include <atomic>
#include <map>
#include <mutex>
#include <thread>

#include "store/client/pool_copy_plan.hpp"
#include "store/cluster/object_store.hpp"
#include "support/checks.hpp"
#include "support/gate.hpp"
#include "support/pages.hpp"
#include "support/scenario.hpp"

namespace kvferry::test {
namespace {

using namespace detail::store;
using Objects = std::map<std::string, std::vector<std::byte>>;

class MapCluster final : public ObjectStore {
 public:
  bool join(std::span<std::byte>) override { return !down; }

  void find(std::span<TierObject> objects) override {
    master.pass();
    std::this_thread::sleep_for(latency.load());
    if (objects[0].name != "kvferry-probe") ++questions;
    each(objects, [&](const TierObject& object) {
      return objects_.contains(object.name) ? TierStatus::ok : TierStatus::missing;
    });
  }

  void get(std::span<TierObject> objects) override {
    master.pass();
    ++questions;
    if (objects[0].name.find("forms") == std::string::npos) nodes.pass();
    each(objects, [&](const TierObject& object) {
      if (catalog_lost && object.name.ends_with("forms-0")) return TierStatus::unreachable;
      const auto found = objects_.find(object.name);
      if (found == objects_.end()) return TierStatus::missing;
      if (found->second.size() != object.data.size()) return TierStatus::damaged;
      std::ranges::copy(found->second, object.data.begin());
      return TierStatus::ok;
    });
  }

  void put(std::span<TierObject> objects, bool replace) override {
    nodes.pass();
    each(objects, [&](const TierObject& object) {
      if (replace) objects_.erase(object.name);
      objects_.try_emplace(object.name, object.data.begin(), object.data.end());
      return TierStatus::ok;
    });
  }

  bool erase(const std::string& prefix) override {
    const std::scoped_lock lock(mutex_);
    if (!down)
      std::erase_if(objects_, [&](const auto& each) { return each.first.starts_with(prefix); });
    return !down;
  }

  /// Calls `change(objects)` under the lock.
  template <typename Change>
  auto with_objects(const Change& change) {
    const std::scoped_lock lock(mutex_);
    return change(objects_);
  }

  std::atomic<bool> down{false};
  std::atomic<bool> catalog_lost{false};
  std::atomic<std::uint64_t> failure_odds{~0ULL};
  std::atomic<int> questions{0};
  std::atomic<std::chrono::milliseconds> latency{};
  Gate master;
  Gate nodes;

 private:
  template <typename Answer>
  void each(std::span<TierObject> objects, const Answer& answer) {
    const std::scoped_lock lock(mutex_);
    for (TierObject& object : objects) {
      const bool fails = down || (object.data.size() < 16384 && !object.data.empty() &&
                                  mix(++calls_) % failure_odds == 0);
      object.status = fails ? TierStatus::unreachable : answer(object);
    }
  }

  std::mutex mutex_;
  Objects objects_;
  std::uint64_t calls_ = 0;
};

class ClusterStore : public testing::Test {
 protected:
  Store host(std::int64_t pool_pages = 64) {
    return Store({.page_tokens = kPageTokens,
                  .host_bytes = pool_pages * (kPageBytes + 256),
                  .cluster = cluster});
  }

  void share(Store& store, std::uint64_t request, std::int64_t pages) {
    put(store, source, request, pages);
    store.flush();
  }

  static void await_cluster(const Store& store, bool up) {
    while ((store.stats().cluster_up == 1) != up)
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }

  /// The names of the objects that are parts.
  std::vector<std::string> parts() {
    return cluster->with_objects([](const Objects& objects) {
      std::vector<std::string> names;
      for (const auto& [name, bytes] : objects) {
        if (name.find("forms") == std::string::npos) names.push_back(name);
      }
      return names;
    });
  }

  std::shared_ptr<MapCluster> cluster = std::make_shared<MapCluster>();
  Rank source{{.seed = 1}};
  Rank destination{{.seed = 2}};
};

TEST_F(ClusterStore, AnotherHostRestoresIntoAnyLayout) {
  for (std::uint64_t seed = 0; seed < 150; ++seed) {
    const Scenario scenario = random_scenario(seed, {}, {}, kPageTokens);
    const SpanSelection wanted = selection_of(*detail::Access::data(scenario.target));
    const std::int64_t pages = wanted.tokens.stop / kPageTokens;
    if (scenario.target.bytes() == 0) continue;
    cluster = std::make_shared<MapCluster>();
    Store writer = host(8192);
    for (const Span& span : scenario.sources) writer.put(span, keys_of(seed, pages + 1)).wait();
    writer.flush();
    Store reader = host(8192);
    const Hit hit = reader.lookup(wanted.spec, keys_of(seed, pages));
    ASSERT_EQ(hit.tokens, wanted.tokens.stop) << "seed " << seed;
    reader.restore(hit, scenario.target).wait();
    ASSERT_EQ(scenario.destination.difference(), "") << "seed " << seed;
  }
}

TEST_F(ClusterStore, APageMayComeFromSeveralHostsAndAPrefixFromSeveralLayouts) {
  Store reader = host();
  share(reader, 1, 1);
  EXPECT_EQ(restore(reader, destination, 1, 6), 1);
  std::vector<std::jthread> hosts;
  hosts.reserve(2);
  for (std::int64_t head = 0; head < 2; ++head) {
    hosts.emplace_back([&, head] {
      Store store = host();
      Rank rank({.planes = {{.heads = heads(head, head + 1, 2)}}});
      put(store, rank, 1, 3);
      store.flush();
    });
  }
  hosts.clear();
  for (const int layer : {0, 1}) {
    Store stage = host();
    Rank rank({.planes = {{.layers = {layer}}}});
    put(stage, rank, 1, 5);
    stage.flush();
  }
  const Hit hit = reader.lookup(destination.cache().spec(), keys_of(1, 6));
  EXPECT_EQ(hit.cluster_tokens, 4 * kPageTokens);
  EXPECT_EQ(restore(reader, destination, 1, 6), 5);
  // Where both layouts are there, at most a quarter of a page is read twice.
  EXPECT_LE(reader.stats().cluster_received_bytes, 5U * kPageBytes);
}

TEST_F(ClusterStore, AMissOf512PagesIsAtMostTwoQuestions) {
  {
    Store writer = host();
    share(writer, 1, 4);
  }
  Store reader = host();
  for (std::uint64_t request = 2; request < 5; ++request) {
    cluster->questions = 0;
    EXPECT_EQ(reader.lookup(destination.cache().spec(), keys_of(request, 512)).tokens, 0);
    EXPECT_LE(cluster->questions, 2);
  }
  EXPECT_EQ(reader.stats().pages, 0U);
}

TEST_F(ClusterStore, ADamagedOrMisnamedObjectIsACountedMissAndIsReplaced) {
  for (int harm = 0; harm < 3; ++harm) {
    cluster = std::make_shared<MapCluster>();
    Store writer = host();
    share(writer, 1, 2);
    const std::vector<std::string> first_two = parts();
    share(writer, 1, 3);
    std::vector<std::string> third;
    std::ranges::set_difference(parts(), first_two, std::back_inserter(third));
    cluster->with_objects([&](Objects& objects) {
      std::vector<std::byte>& bytes = objects[third.at(0)];
      if (harm == 0) bytes[100] ^= std::byte{1};
      if (harm == 1) bytes.pop_back();
      if (harm == 2) bytes = objects[first_two[0]];
    });
    Store reader = host();
    EXPECT_EQ(restore(reader, destination, 1, 3), 2);
    EXPECT_EQ(reader.stats().corrupt_parts, 1U);
    share(reader, 1, 3);
    Store another = host();
    EXPECT_EQ(restore(another, destination, 1, 3), 3);
  }
}

TEST_F(ClusterStore, ADamagedCatalogIsCountedOnceAndWrittenAgain) {
  {
    Store writer = host();
    share(writer, 1, 2);
  }
  cluster->with_objects([](Objects& objects) {
    for (auto& [name, bytes] : objects) {
      if (name.ends_with("forms-0")) bytes[9] ^= std::byte{1};
    }
  });
  Store store = host();
  EXPECT_EQ(restore(store, destination, 1, 2), 0);
  share(store, 2, 2);
  Store another = host();
  EXPECT_EQ(restore(another, destination, 1, 2), 2);
  EXPECT_EQ(store.stats().corrupt_parts + another.stats().corrupt_parts, 1U);
}

TEST_F(ClusterStore, HostsThatKnowTheFormsShareWhileTheCatalogIsUnreachable) {
  std::array stores{host(), host()};
  for (Store& store : stores) share(store, 1, 2);
  cluster->catalog_lost = true;
  for (Store& store : stores) store.purge(source.cache().spec().model);  // They must read it again.
  share(stores[0], 2, 2);
  EXPECT_EQ(restore(stores[1], destination, 2, 2), 2);
  EXPECT_EQ(stores[1].stats().cluster_up, 1U);
}

TEST_F(ClusterStore, AHangingMasterCostsOnlyTheClustersHits) {
  Store writer = host();
  Store store = host(16);
  share(writer, 100, 4);
  cluster->master.shut();
  EXPECT_EQ(restore(store, destination, 100, 4), 0);
  await_cluster(store, false);
  for (std::uint64_t request = 0; request < 20; ++request) {
    put(store, source, request, 4);
    EXPECT_EQ(restore(store, destination, request, 6), 4);
  }
  EXPECT_EQ(store.stats().late_lookups, 1U);
  EXPECT_GE(store.stats().unshared_pages, 60U);
  cluster->master.open();
  await_cluster(store, true);
  await_cluster(writer, true);
  store.flush();
  EXPECT_EQ(restore(store, destination, 100, 4), 4);
  EXPECT_EQ(restore(writer, destination, 19, 4), 4);
}

TEST_F(ClusterStore, ALocalHitDoesNotWaitForASlowMasterToAddAFewTokens) {
  Store writer = host();
  Store reader = host();
  share(writer, 1, 4);
  share(writer, 2, 4);
  share(reader, 1, 2);
  cluster->latency = std::chrono::milliseconds(40);
  for (std::uint64_t missing = 100; missing < 105; ++missing)
    EXPECT_EQ(restore(reader, destination, missing, 4), 0);
  EXPECT_EQ(restore(reader, destination, 1, 4), 2);
  EXPECT_EQ(restore(reader, destination, 2, 4), 4);
}

// A busy machine may not read the disk in time, so one success is enough.
TEST_F(ClusterStore, AHangingMasterLeavesTimeForTheDisk) {
  std::int64_t tokens = 0;
  for (int attempt = 0; attempt < 10 && tokens != 4 * kPageTokens; ++attempt) {
    const TemporaryFolder folder;
    Store store({.page_tokens = kPageTokens,
                 .host_bytes = 8 * (kPageBytes + 256),
                 .disk_path = folder.path(),
                 .disk_bytes = 1U << 20U,
                 .cluster = cluster});
    for (std::uint64_t request = 0; request < 4; ++request) share(store, request, 4);
    cluster->master.shut();
    const Hit hit =
        store.lookup(destination.cache().spec(), keys_of(0, 5), Seconds(60), Seconds(0.3));
    tokens = hit.disk_tokens;
    cluster->master.open();
  }
  EXPECT_EQ(tokens, 4 * kPageTokens);
}

TEST_F(ClusterStore, APageThatLacksItsFirstRowsIsNotShared) {
  Store store = host();
  store.put(source.hold({.tokens = range(3, kPageTokens), .content = 1}), keys_of(1, 1)).wait();
  store.flush();
  EXPECT_TRUE(parts().empty());
  share(store, 1, 1);
  EXPECT_FALSE(parts().empty());
}

TEST_F(ClusterStore, AHangingNodeGivesTheShorterHitAtTheDeadline) {
  Store writer = host();
  Store reader = host();
  share(writer, 1, 4);
  share(reader, 1, 2);
  cluster->nodes.shut();
  const Hit hit =
      reader.lookup(destination.cache().spec(), keys_of(1, 4), Seconds(60), Seconds(0.05));
  EXPECT_EQ(hit.tokens, 2 * kPageTokens);
  cluster->nodes.open();
  EXPECT_EQ(restore(reader, destination, 1, 4), 4);
}

TEST_F(ClusterStore, SharingBeginsAndResumesWhenTheClusterComes) {
  cluster->down = true;
  Store writer = host();
  for (std::uint64_t request = 1; request <= 2; ++request) {
    await_cluster(writer, false);
    share(writer, request, 4);
    cluster->with_objects([](Objects& objects) { objects.clear(); });
    cluster->down = false;
    await_cluster(writer, true);
    writer.flush();
    Store reader = host();
    EXPECT_EQ(restore(reader, destination, request, 4), 4);
    cluster->down = true;
  }
}

TEST_F(ClusterStore, PurgedPagesDoNotComeBackEvenIfTheClusterWasDown) {
  Store store = host();
  for (const bool down : {false, true}) {
    share(store, 1, 4);
    cluster->down = down;
    await_cluster(store, !down);
    EXPECT_EQ(store.purge(source.cache().spec().model), !down);
    cluster->down = false;
    await_cluster(store, true);
    EXPECT_EQ(restore(store, destination, 1, 4), 0);
    while (!parts().empty()) std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
}

TEST_F(ClusterStore, HostsOfManyLayoutsOnAFailingClusterGetNoWrongByte) {
  cluster->failure_odds = 40;
  const std::vector<RankShape> shapes{{},
                                      {.planes = {{.heads = heads(0, 1, 2)}}},
                                      {.planes = {{.heads = heads(1, 2, 2)}}},
                                      {.planes = {{.layers = {1}}}}};
  std::atomic<std::uint64_t> from_cluster{0};
  std::vector<std::jthread> threads;
  threads.reserve(shapes.size());
  std::array stores{host(20), host(20)};
  for (const RankShape& shape : shapes) {
    threads.emplace_back([&, seed = threads.size()] {
      Store& store = stores.at(seed % 2);
      Rank from(shape);
      Rank to(shape);
      Random random(seed);
      for (int round = 0; round < 300; ++round) {
        const std::uint64_t request = random.below(12);
        ASSERT_GE(restore(store, to, request, 6), 0);
        put(store, from, request, random.between(1, 6));
        if (random.one_in(10)) store.flush();
        if (random.one_in(100)) store.purge(from.cache().spec().model);
        cluster->with_objects([&](Objects& objects) {
          if (objects.size() < 60) return;
          objects.erase(std::next(objects.begin(), random.between(0, std::ssize(objects) - 1)));
        });
      }
      from_cluster += store.stats().cluster_hit_tokens;
    });
  }
  threads.clear();
  EXPECT_GT(from_cluster, 0U);
}

}  // namespace
}  // namespace kvferry::test
