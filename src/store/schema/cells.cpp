#include "store/schema/cells.hpp"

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

}  // namespace kvferry::detail::store
