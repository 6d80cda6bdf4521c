// The parts of the index, each against a plain model.
#include <algorithm>
#include <map>
#include <set>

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

using Points = std::multiset<std::tuple<int, std::int64_t, std::uint32_t>>;

Points points_of(const std::vector<PageRegion>& regions) {
  Points points;
  for (const auto& [cells, rows] : regions) {
    for (const int layer : cells.layers) {
      for (std::int64_t head = cells.heads.start; head < cells.heads.stop; ++head) {
        for (std::uint32_t row = 0; row < 3; ++row) {
          if (rows.contains(row)) points.emplace(layer, head, row);
        }
      }
    }
  }
  return points;
}

PageRegion random_region(Random& random) {
  CellRect cells{.layers = {}, .heads = {.start = random.between(0, 5), .stop = 0}};
  cells.heads.stop = random.between(cells.heads.start + 1, 8);
  for (int layer = 0; layer < 6; ++layer) {
    if (!random.one_in(3)) cells.layers.push_back(layer);
  }
  return {.cells = cells,
          .rows = RowMask::where(3, [&](std::uint32_t) { return !random.one_in(4); })};
}

TEST(ExtractOverlap, EachCellIsEitherExtractedOrLeft) {
  Random random(0);
  for (int round = 0; round < 300; ++round) {
    std::vector<PageRegion> remaining{random_region(random)};
    for (int step = 0; step < 4; ++step) {
      const PageRegion cut = random_region(random);
      const Points inside = points_of({cut});
      Points taken;
      Points left;
      for (const auto& point : points_of(remaining))
        (inside.contains(point) ? taken : left).insert(point);
      ASSERT_EQ(points_of(extract_overlap(remaining, cut.cells, cut.rows)), taken);
      ASSERT_EQ(points_of(remaining), left);
    }
  }
}

}  // namespace
}  // namespace kvferry::test
