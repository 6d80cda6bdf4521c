#include "staging/arena.hpp"

#include <bit>
#include <iterator>
#include <map>

#include "support/checks.hpp"
#include "support/random.hpp"

namespace kvferry::test {
namespace {

using detail::ArenaRegion;
using detail::ArenaSizes;
using detail::BuddyAllocator;
using detail::Credits;
using detail::Memory;
using detail::Role;

/// Ranges that are in use.
class UsedRanges {
 public:
  explicit UsedRanges(std::uint64_t capacity) : capacity_(capacity) {}

  /// Returns false if the range overlaps another, or ends past the capacity.
  bool add(std::uint64_t offset, std::uint64_t bytes) {
    const auto next = ranges_.lower_bound(offset);
    const std::uint64_t limit = next == ranges_.end() ? capacity_ : next->first;
    const bool clear_before =
        next == ranges_.begin() || std::prev(next)->first + std::prev(next)->second <= offset;
    ranges_[offset] = bytes;
    return clear_before && offset + bytes <= limit;
  }

  ArenaRegion remove_any(Random& random) {
    const auto chosen = std::next(ranges_.begin(), random.between(0, std::ssize(ranges_) - 1));
    const ArenaRegion region{.memory = {}, .offset = chosen->first, .bytes = chosen->second};
    ranges_.erase(chosen);
    return region;
  }

  [[nodiscard]] bool empty() const { return ranges_.empty(); }

 private:
  std::uint64_t capacity_;
  std::map<std::uint64_t, std::uint64_t> ranges_;
};

TEST(Buddy, RandomUseNeverOverlapsAndAllMergesBack) {
  for (const std::uint64_t granules : {1U, 7U, 256U, 1000U}) {
    Random random(granules);
    BuddyAllocator allocator(granules * 64, 64);
    UsedRanges used(allocator.capacity());
    for (int step = 0; step < 5000; ++step) {
      const std::uint64_t bytes = 1 + random.below(std::size_t{64} << random.below(7));
      if (!used.empty() && random.below(5) < 2) {
        allocator.free(used.remove_any(random).offset);
      } else if (const auto offset = allocator.allocate(bytes)) {
        ASSERT_TRUE(used.add(*offset, bytes));
        ASSERT_EQ(*offset % std::bit_ceil(bytes), 0U);
      } else {
        ASSERT_LT(allocator.largest_free(), bytes);
      }
    }
    while (!used.empty()) allocator.free(used.remove_any(random).offset);
    EXPECT_EQ(allocator.in_use(), 0U);
    EXPECT_EQ(allocator.largest_free(), std::bit_floor(allocator.capacity()));
  }
}

TEST(Buddy, AllOfACapacityThatIsNoPowerOfTwoIsUsable) {
  BuddyAllocator allocator(std::uint64_t{13} * 256, 256);
  EXPECT_EQ(allocator.allocate(2048), 0U);
  EXPECT_EQ(allocator.allocate(256), 2048U);
  while (allocator.allocate(1)) {
  }
  EXPECT_EQ(allocator.in_use(), allocator.capacity());
}

TEST(Buddy, MisuseIsAnError) {
  BuddyAllocator allocator(4096, 256);
  ASSERT_EQ(allocator.allocate(1024), 0U);
  ASSERT_EQ(allocator.allocate(1024), 1024U);
  allocator.free(1024);
  EXPECT_TRUE(refused([&] { allocator.free(1024); }, {"offset 1024", "twice"}));
  EXPECT_TRUE(refused([&] { allocator.free(256); }, {"offset 256"}));
  EXPECT_TRUE(refused([&] { allocator.free(4096); }, {"offset 4096"}));
  EXPECT_TRUE(refused([&] { allocator.allocate(0); }, {"0 B"}));
  EXPECT_EQ(allocator.allocate(~std::uint64_t{0}), std::nullopt);
  EXPECT_EQ(allocator.in_use(), 1024U);
  EXPECT_TRUE(refused([] { const BuddyAllocator bad(4096, 100); }, {"100 B"}));
  EXPECT_TRUE(refused([] { const BuddyAllocator bad(1000, 256); }, {"1000 B"}));
}

TEST(Credits, RandomUseStaysWithinTheArena) {
  for (const std::uint64_t wanted : {ArenaSizes::kMinArenaBytes, std::uint64_t{1000003}}) {
    Random random(wanted);
    Credits credits(wanted);
    const ArenaSizes sizes = credits.sizes(Memory::Kind::host);
    ASSERT_LE(sizes.bytes, wanted);
    UsedRanges used(sizes.bytes);
    for (int step = 0; step < 5000; ++step) {
      const Role role = random.one_in(2) ? Role::sender : Role::receiver;
      if (!used.empty() && random.below(5) < 2) {
        credits.release(used.remove_any(random));
      } else if (const auto region =
                     credits.acquire(role, {}, 1 + random.below(sizes.chunk_bytes))) {
        ASSERT_TRUE(used.add(region->offset, region->bytes));
        ASSERT_EQ(region->offset % 16, 0U);
      }
    }
    while (!used.empty()) credits.release(used.remove_any(random));
    EXPECT_EQ(credits.in_use(), 0U);
  }
}

TEST(Credits, NeitherRoleCanTakeTheOthersReserve) {
  for (const auto& [greedy, other] :
       {std::pair{Role::sender, Role::receiver}, {Role::receiver, Role::sender}}) {
    Credits credits(ArenaSizes::kMinArenaBytes);
    const ArenaSizes sizes = credits.sizes(Memory::Kind::host);
    while (credits.acquire(greedy, {}, 1)) {
    }
    EXPECT_TRUE(credits.acquire(other, {}, sizes.chunk_bytes));
    EXPECT_EQ(credits.in_use(), sizes.bytes);
  }
}

TEST(Credits, MoreThanAChunkIsRefused) {
  Credits credits(ArenaSizes::kMinArenaBytes);
  const std::uint64_t bytes = credits.sizes(Memory::Kind::host).chunk_bytes + 1;
  EXPECT_TRUE(refused([&] { credits.acquire(Role::sender, {}, bytes); }, {std::to_string(bytes)}));
}

using Arena = OnEachDevice;

TEST_P(Arena, IsMadeOnceAndHoldsOnlyRegionsThatFit) {
  const Memory memory = Memory::of(device());
  for (const bool shareable : {false, true}) {
    detail::Arenas arenas(65536, shareable);
    const auto containing = [&](std::uint64_t offset, std::uint64_t bytes) {
      return &arenas.containing({.memory = memory, .offset = offset, .bytes = bytes});
    };
    EXPECT_EQ(arenas.total_bytes(), 0U);
    EXPECT_EQ(containing(64512, 1024), arenas.in(memory).get());
    EXPECT_EQ(arenas.total_bytes(), 65536U);
    EXPECT_TRUE(refused([&] { containing(65024, 1024); }, {"offset 65024", "65536 B"}));
    EXPECT_TRUE(refused([&] { containing(256, ~std::uint64_t{0}); }, {"offset 256"}));
  }
}

INSTANTIATE_TEST_SUITE_P(On, Arena, each_device(), device_name);

}  // namespace
}  // namespace kvferry::test
