#include "store/schema/cells.hpp"

#include <algorithm>
#include <iterator>
#include <utility>

namespace kvferry::detail::store {

PlaneKind PlaneKind::of(const PlaneSpec& plane) {
  return {.name = plane.name,
          .dtype = plane.dtype,
          .format = plane.format,
          .row_shape = plane.row_shape,
          .heads = plane.heads.total,
          .tokens_per_row = plane.tokens_per_row,
          .state = plane.state};
}

CellRect CellRect::of(const PlaneSpec& plane) {
  return {.layers = plane.layers, .heads = {.start = plane.heads.start, .stop = plane.heads.stop}};
}

PlaneSpec page_plane(const PlaneKind& kind, const CellRect& cells, std::int64_t page_tokens) {
  return {.name = kind.name,
          .dtype = kind.dtype,
          .format = kind.format,
          .row_shape = kind.row_shape,
          .layers = cells.layers,
          .heads = {.start = cells.heads.start, .stop = cells.heads.stop, .total = kind.heads},
          .tokens_per_row = kind.tokens_per_row,
          .state = kind.state,
          .group = {},
          .block_tokens = page_tokens};
}

std::uint64_t bytes_per_row(const PlaneSpec& plane) {
  return plane.layers.size() *
         static_cast<std::uint64_t>((plane.heads.stop - plane.heads.start) * cell_bytes(plane));
}

std::vector<PageRegion> extract_overlap(std::vector<PageRegion>& remaining, const CellRect& cells,
                                        const RowMask& rows) {
  std::vector<PageRegion> extracted;
  for (PageRegion& region : std::exchange(remaining, {})) {
    const CellRect& whole = region.cells;
    CellRect inside{.layers = {},
                    .heads = {.start = std::max(whole.heads.start, cells.heads.start),
                              .stop = std::min(whole.heads.stop, cells.heads.stop)}};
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
