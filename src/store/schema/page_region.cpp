#include "store/schema/page_region.hpp"

#include <iterator>
#include <utility>

namespace kvferry::detail::store {

bool rects_overlap(const CellRect& a, const CellRect& b) {
  return intersect_ranges(a.heads, b.heads).size() > 0 &&
         std::ranges::any_of(a.layers,
                             [&](int id) { return std::ranges::binary_search(b.layers, id); });
}

std::vector<PageRegion> extract_overlap(std::vector<PageRegion>& remaining, const CellRect& cells,
                                        const RowMask& rows) {
  std::vector<PageRegion> extracted;
  for (PageRegion& region : std::exchange(remaining, {})) {
    const CellRect& whole = region.cells;
    CellRect inside{.layers = {}, .heads = intersect_ranges(whole.heads, cells.heads)};
    if (inside.heads.size() > 0 && region.rows.intersects(rows)) {
      std::ranges::set_intersection(whole.layers, cells.layers, std::back_inserter(inside.layers));
    }
    if (inside.layers.empty()) {
      remaining.push_back(std::move(region));
      continue;
    }
    const auto keep = [&](const std::vector<int>& layers, Range heads, const RowMask& kept_rows) {
      if (layers.empty() || heads.size() <= 0 || kept_rows.empty()) return;
      remaining.push_back({.cells = {.layers = layers, .heads = heads}, .rows = kept_rows});
    };
    std::vector<int> other_layers;
    std::ranges::set_difference(whole.layers, cells.layers, std::back_inserter(other_layers));
    keep(other_layers, whole.heads, region.rows);
    keep(inside.layers, {.start = whole.heads.start, .stop = inside.heads.start}, region.rows);
    keep(inside.layers, {.start = inside.heads.stop, .stop = whole.heads.stop}, region.rows);
    keep(inside.layers, inside.heads, region.rows.difference(rows));
    extracted.push_back({.cells = std::move(inside), .rows = region.rows.intersection(rows)});
  }
  return extracted;
}

}  // namespace kvferry::detail::store
