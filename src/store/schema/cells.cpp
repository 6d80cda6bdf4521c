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

Cells Cells::of(const PlaneSpec& plane) {
  return {.layers = plane.layers, .heads = {.start = plane.heads.start, .stop = plane.heads.stop}};
}

PlaneSpec page_plane(const PlaneKind& kind, const Cells& cells, std::int64_t page_tokens) {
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

std::vector<Patch> carve(std::vector<Patch>& open, const Cells& cut, const RowMask& rows) {
  std::vector<Patch> taken;
  for (Patch& patch : std::exchange(open, {})) {
    const Cells& whole = patch.cells;
    Cells inside{.layers = {},
                 .heads = {.start = std::max(whole.heads.start, cut.heads.start),
                           .stop = std::min(whole.heads.stop, cut.heads.stop)}};
    if (inside.heads.size() > 0 && patch.rows.meets(rows)) {
      std::ranges::set_intersection(whole.layers, cut.layers, std::back_inserter(inside.layers));
    }
    if (inside.layers.empty()) {
      open.push_back(std::move(patch));
      continue;
    }
    const auto leave = [&](const std::vector<int>& layers, Range heads, const RowMask& left) {
      if (layers.empty() || heads.size() <= 0 || left.empty()) return;
      open.push_back({.cells = {.layers = layers, .heads = heads}, .rows = left});
    };
    std::vector<int> other_layers;
    std::ranges::set_difference(whole.layers, cut.layers, std::back_inserter(other_layers));
    leave(other_layers, whole.heads, patch.rows);
    leave(inside.layers, {.start = whole.heads.start, .stop = inside.heads.start}, patch.rows);
    leave(inside.layers, {.start = inside.heads.stop, .stop = whole.heads.stop}, patch.rows);
    leave(inside.layers, inside.heads, patch.rows.without(rows));
    taken.push_back({.cells = std::move(inside), .rows = patch.rows.within(rows)});
  }
  return taken;
}

}  // namespace kvferry::detail::store
