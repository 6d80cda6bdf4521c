// The parts of the index, each against a plain model.
#include <algorithm>
#include <map>
#include <set>

#include "store/index/free_space.hpp"
#include "store/index/page_table.hpp"
#include "support/checks.hpp"
#include "support/random.hpp"

namespace kvferry::test {
namespace {

using namespace detail::store;

TEST(FreeSpace, RunsNeverOverlapAndAllMergeBack) {
  constexpr std::uint32_t kSlots = 1000;
  FreeSpace space(kSlots);
  std::string used(kSlots, '.');
  std::vector<std::pair<std::uint32_t, std::uint32_t>> runs;
  Random random(0);
  for (int step = 0; step < 20000 || !runs.empty(); ++step) {
    if (step < 20000 && (runs.empty() || random.below(5) < 3)) {
      const auto count = static_cast<std::uint32_t>(random.between(1, 60));
      const auto first = space.take(count);
      ASSERT_EQ(first.has_value(), used.find(std::string(count, '.')) != std::string::npos);
      if (!first) continue;
      ASSERT_EQ(used.substr(*first, count), std::string(count, '.'));
      used.replace(*first, count, count, 'x');
      runs.emplace_back(*first, count);
    } else {
      std::swap(runs[random.below(runs.size())], runs.back());
      const auto [first, count] = runs.back();
      runs.pop_back();
      space.give(first, count);
      used.replace(first, count, count, '.');
    }
  }
  EXPECT_EQ(space.take(kSlots), 0U);
}

TEST(PageTable, AgreesWithAMap) {
  // Equal seeds, so that the two models' hashes collide.
  const std::array models{Model{.name = "a"}, Model{.name = "b"}};
  PageTable table;
  std::map<std::pair<const Model*, std::string>, Page*> known;
  Random random(0);
  for (int step = 0; step < 30000; ++step) {
    const Model* model = &models.at(random.below(2));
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

Points points_of(const std::vector<Patch>& patches) {
  Points points;
  for (const auto& [cells, rows] : patches) {
    for (const int layer : cells.layers) {
      for (std::int64_t head = cells.heads.start; head < cells.heads.stop; ++head) {
        for (std::uint32_t row = 0; row < 3; ++row) {
          if (rows.has(row)) points.emplace(layer, head, row);
        }
      }
    }
  }
  return points;
}

Patch random_patch(Random& random) {
  Cells cells{.layers = {}, .heads = {.start = random.between(0, 5), .stop = 0}};
  cells.heads.stop = random.between(cells.heads.start + 1, 8);
  for (int layer = 0; layer < 6; ++layer) {
    if (!random.one_in(3)) cells.layers.push_back(layer);
  }
  return {.cells = cells,
          .rows = RowMask::where(3, [&](std::uint32_t) { return !random.one_in(4); })};
}

TEST(Carve, EachRowOfEachCellIsTakenOrLeftOnce) {
  Random random(0);
  for (int round = 0; round < 300; ++round) {
    std::vector<Patch> open{random_patch(random)};
    for (int step = 0; step < 4; ++step) {
      const Patch cut = random_patch(random);
      const Points inside = points_of({cut});
      Points taken;
      Points left;
      for (const auto& point : points_of(open))
        (inside.contains(point) ? taken : left).insert(point);
      ASSERT_EQ(points_of(carve(open, cut.cells, cut.rows)), taken);
      ASSERT_EQ(points_of(open), left);
    }
  }
}

}  // namespace
}  // namespace kvferry::test
