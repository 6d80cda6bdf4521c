// A store with a disk tier: saving, promotion, restarts and events.
#include <fstream>
#include <map>

#include "store/client/pool_copy_plan.hpp"
#include "store/service/local_service.hpp"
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
    for (const auto& entry : std::filesystem::recursive_directory_iterator(folder.path())) {
      if (entry.path().extension() == ".kvpart") found.push_back(entry.path());
    }
    std::ranges::sort(found);
    return found;
  }

  [[nodiscard]] std::filesystem::path journal() const { return folder.path() + "/kvferry-journal"; }

  /// No put waits for the disk, so a pool this small would evict pages before they are saved.
  Stats save(Store& store, std::uint64_t request, std::int64_t pages) {
    const Stats stats = put(store, source, request, pages);
    store.flush();
    return stats;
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
  for (std::uint64_t request = 0; request < 10; ++request) save(store, request, 4);
  for (std::uint64_t request = 0; request < 10; ++request) {
    EXPECT_EQ(restore(store, destination, request, 4), 4);
  }
  EXPECT_EQ(store.stats().demoted_bytes, 40U * kPageBytes);
  EXPECT_GE(store.stats().promoted_bytes, 34U * kPageBytes);
}

TEST_F(DiskStore, ASmallerPoolOrDiskKeepsTheFirstPages) {
  {
    Store store(room_for(8, 100));
    save(store, 1, 8);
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
        store.flush();
        put(store, filler, 100 + 8 * round + other, 8);
      }
      store.flush();
      const auto gap = std::ranges::find_if(cells, [](int have) { return have != 15; });
      Rank reader({.token_shard = {}, .seed = round});
      ASSERT_EQ(restore(store, reader, 1, 4), (gap - cells.begin()) / kPageTokens)
          << "seed " << seed << ", round " << round;
    }
  }
}

TEST_F(DiskStore, TheEndOfAPrefixMakesRoomForItsStart) {
  Store store(room_for(4, 100));
  save(store, 1, 4);
  save(store, 2, 4);
  EXPECT_EQ(save(store, 1, 8).bytes, 4U * kPageBytes);
  EXPECT_EQ(restore(store, destination, 1, 8), 4);
}

TEST_F(DiskStore, APageThatTheDiskHasDroppedIsSavedAgainWhenItIsUsed) {
  {
    Store store(room_for(16, 8));
    for (std::uint64_t request = 0; request < 4; ++request) save(store, request, 4);
    EXPECT_EQ(restore(store, destination, 0, 4), 4);
  }
  Store store(room_for(16, 8));
  EXPECT_EQ(restore(store, destination, 0, 4) + restore(store, destination, 3, 4), 8);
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
  const Hit hit = session.lookup({&all.spec, 1}, keys_of(1, 8), 1000, 1000);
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

TEST_F(DiskStore, RecencySurvivesARestartAndTheJournalsCompaction) {
  for (const int lookups : {1, 3000}) {
    std::filesystem::remove_all(folder.path());
    {
      Store store(room_for(8, 6));
      for (std::uint64_t request = 0; request < 3; ++request) save(store, request, 2);
      for (int i = 0; i < lookups; ++i) {
        EXPECT_EQ(restore(store, destination, 2, 2) + restore(store, destination, 0, 2), 4);
      }
    }
    EXPECT_LT(std::filesystem::file_size(journal()), 40000U);
    Store store(room_for(8, 6));
    save(store, 3, 2);
    EXPECT_EQ(restore(store, destination, 1, 2), 0);
    EXPECT_EQ(restore(store, destination, 0, 2) + restore(store, destination, 2, 2), 4);
  }
}

TEST_F(DiskStore, ADamagedJournalLosesNoPage) {
  {
    Store store(room_for(8, 100));
    save(store, 1, 3);
  }
  const std::uintmax_t size = std::filesystem::file_size(journal());
  for (std::uintmax_t at = 0; at < size; at += 7) {
    if (at % 2 == 0) {
      std::filesystem::resize_file(journal(), at);
    } else {
      std::fstream(journal()).seekp(static_cast<std::streamoff>(at)).put('?');
    }
    Store store(room_for(8, 100));
    ASSERT_EQ(restore(store, destination, 1, 3), 3) << "byte " << at;
    ASSERT_EQ(store.stats().disk_bytes_in_use, 3U * kFileBytes);
  }
}

// A reader that applies the events knows what `usage` and `peek` say.
TEST_F(DiskStore, EventsTellWhereEachPageIs) {
  Store store(room_for(6, 14));
  std::uint64_t last = store.events().last;
  std::map<std::string, PageTiers> known;
  Random random(0);
  for (int step = 0; step < 300; ++step) {
    if (random.one_in(2)) put(store, source, random.below(8), random.between(1, 4));
    if (random.one_in(2)) restore(store, destination, random.below(8), 4);
    if (random.one_in(50)) store.purge(source.cache().spec().model);
    store.flush();
    for (const PageEvent& event : store.events(last).events) {
      ASSERT_EQ(event.sequence, ++last);
      ASSERT_EQ(event.before, std::exchange(known[event.key], event.after));
    }
    ModelUsage expected;
    for (const auto& [key, tiers] : known) {
      expected.host_pages += tiers.host ? 1 : 0;
      expected.disk_pages += tiers.disk ? 1 : 0;
    }
    const ModelUsage usage = store.usage().empty() ? ModelUsage{} : store.usage()[0];
    ASSERT_EQ(usage.host_pages, expected.host_pages);
    ASSERT_EQ(usage.host_bytes, expected.host_pages * kPageBytes);
    ASSERT_EQ(usage.disk_bytes, expected.disk_pages * kFileBytes);
    ASSERT_EQ(files().size(), expected.disk_pages);
    const bool has_first = known["0/0"] != PageTiers{};
    ASSERT_EQ(store.peek({&source.cache().spec(), 1}, keys_of(0, 1)) > 0, has_first);
  }
}

}  // namespace
}  // namespace kvferry::test
