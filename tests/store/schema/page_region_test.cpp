// The arithmetic of regions, against sets of single cells.
#include "store/schema/page_region.hpp"

#include <set>
#include <tuple>

#include "support/checks.hpp"
#include "support/random.hpp"

namespace kvferry::test {
namespace {

using namespace detail::store;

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
