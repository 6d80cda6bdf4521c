#include "store/cells.hpp"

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

std::vector<Cells> carve(std::vector<Cells>& open, const Cells& cut) {
  std::vector<Cells> taken;
  for (Cells& whole : std::exchange(open, {})) {
    Cells inside{.layers = {},
                 .heads = {.start = std::max(whole.heads.start, cut.heads.start),
                           .stop = std::min(whole.heads.stop, cut.heads.stop)}};
    if (inside.heads.size() > 0) {
      std::ranges::set_intersection(whole.layers, cut.layers, std::back_inserter(inside.layers));
    }
    if (inside.layers.empty()) {
      open.push_back(std::move(whole));
      continue;
    }
    Cells other_layers{.layers = {}, .heads = whole.heads};
    std::ranges::set_difference(whole.layers, cut.layers, std::back_inserter(other_layers.layers));
    if (!other_layers.layers.empty()) open.push_back(std::move(other_layers));
    for (const Range heads : {Range{.start = whole.heads.start, .stop = inside.heads.start},
                              Range{.start = inside.heads.stop, .stop = whole.heads.stop}}) {
      if (heads.size() > 0) open.push_back({.layers = inside.layers, .heads = heads});
    }
    taken.push_back(std::move(inside));
  }
  return taken;
}

}  // namespace kvferry::detail::store
