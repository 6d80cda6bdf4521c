// The index's containers, each against a simple reference model.
#include <algorithm>
#include <map>

#include "store/index/page_table.hpp"
#include "store/index/slot_allocator.hpp"
#include "support/checks.hpp"
#include "support/random.hpp"

namespace kvferry::test {
namespace {

using namespace detail::store;

TEST(SlotAllocator, RunsNeverOverlapAndAllMergeBack) {
  constexpr std::uint32_t kSlots = 1000;
  SlotAllocator allocator(kSlots);
  std::string used(kSlots, '.');
  std::vector<std::pair<std::uint32_t, std::uint32_t>> runs;
  Random random(0);
  for (int step = 0; step < 20000 || !runs.empty(); ++step) {
    if (step < 20000 && (runs.empty() || random.below(5) < 3)) {
      const auto count = static_cast<std::uint32_t>(random.between(1, 60));
      const auto first = allocator.allocate(count);
      ASSERT_EQ(first.has_value(), used.find(std::string(count, '.')) != std::string::npos);
      if (!first) continue;
      ASSERT_EQ(used.substr(*first, count), std::string(count, '.'));
      used.replace(*first, count, count, 'x');
      runs.emplace_back(*first, count);
    } else {
      std::swap(runs[random.below(runs.size())], runs.back());
      const auto [first, count] = runs.back();
      runs.pop_back();
      allocator.deallocate(first, count);
      used.replace(first, count, count, '.');
    }
  }
  EXPECT_EQ(allocator.allocate(kSlots), 0U);
}

TEST(PageTable, AgreesWithAMap) {
  // Equal seeds, so that the two models' hashes collide.
  const std::array models{InternedModel{.name = "a"}, InternedModel{.name = "b"}};
  PageTable table;
  std::map<std::pair<const InternedModel*, std::string>, Page*> known;
  Random random(0);
  for (int step = 0; step < 30000; ++step) {
    const InternedModel* model = &models.at(random.below(2));
    PageKeys keys;
    keys.push_back(std::to_string(random.below(500)));
    Page*& page = known[{model, std::string(keys[0])}];
    ASSERT_EQ(table.find(model, keys, 1)[0], page);
    if (page == nullptr) {
      page = &table.find_or_add(model, keys[0], 0);
    } else if (random.one_in(2)) {
      table.erase(*std::exchange(page, nullptr));
    }
  }
}

}  // namespace
}  // namespace kvferry::test
