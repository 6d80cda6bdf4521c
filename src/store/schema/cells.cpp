#include "store/schema/cells.hpp"

#include "layout/piece.hpp"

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

std::optional<packing::Layout> packed_layout(const PlaneSpec& plane, std::int64_t page_tokens) {
  // With a spill slot for each 20 tiles, a pool holds 1.285 times as many pages.
  constexpr std::uint32_t kTilesPerSpillSlot = 20;
  const std::int64_t rows = rows_in_page(plane, page_tokens);
  const std::uint64_t bytes = bytes_per_row(plane) * static_cast<std::uint64_t>(rows);
  if (!is_bf16(plane.dtype) || rows == 1 || rows * cell_bytes(plane) % packing::kTileBytes != 0 ||
      bytes > kMaxPieceBytes) {
    return std::nullopt;
  }
  const auto tiles = static_cast<std::uint32_t>(bytes / packing::kTileBytes);
  return packing::Layout{.tiles = tiles, .spill_slots = tiles / kTilesPerSpillSlot};
}

std::uint64_t bytes_per_row(const PlaneSpec& plane) {
  return plane.layers.size() *
         static_cast<std::uint64_t>((plane.heads.stop - plane.heads.start) * cell_bytes(plane));
}

}  // namespace kvferry::detail::store
