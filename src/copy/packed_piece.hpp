// The index arithmetic of a copy between a cache and packed pages. Shared by the CPU and the GPU.
//
// The plan of such a copy is made as if the pages were not packed. Its addresses on that side are
// never accessed: they only say which tile a byte belongs to, and where in the tile.
#pragma once

#include <cstdint>

#include "copy/packing.hpp"
#include "layout/piece.hpp"

namespace kvferry::detail::packing {

/// The cells of a piece that lie in some consecutive tiles of one head.
struct TileCells {
  TileRef first_tile;
  std::uint32_t counter = 0;  ///< The index of the page's count of spilled tiles.
  /// Bytes of `PackedPiece::head`. The range is empty if the piece has no row in the tiles.
  std::uint32_t start = 0;
  std::uint32_t stop = 0;
  std::uint64_t cache_shift = 0;  ///< Added to a cache address, it selects the tiles' head.
  std::uint64_t origin = 0;       ///< The plan's address for the first byte of the tiles.
};

/// A piece whose pages are packed, each in a buffer of its own. Before packing, a page is in the
/// order layer, head, row, and each head is a whole number of tiles.
struct PackedPiece {
  Piece head;     ///< The piece, narrowed to its first head.
  Layout layout;  ///< Of each page. It has no tiles if the piece is not packed.
  Direction direction = Direction::pack;
  std::int64_t cache_head_stride = 0;
  std::uint64_t pool = 0;  ///< The address of the page whose entry in the block table is 0.
  Divider period;          ///< `head.period`, for dividing.
  Divider tiles_per_head;
  Divider tiles_per_page;  ///< In one layer, and only those of the piece's heads.
  std::uint32_t first_page = 0;
  std::uint32_t pages = 0;
  std::uint32_t first_counter = 0;
  bool has_whole_pages = false;

  [[nodiscard]] KVFERRY_HOST_DEVICE bool is_packed() const { return layout.tiles > 0; }
  /// A layer's tiles are numbered by page, head and position.
  [[nodiscard]] KVFERRY_HOST_DEVICE std::uint32_t tiles_per_layer() const {
    return pages * tiles_per_page.value;
  }

  /// `count` tiles from number `tile` on, which must all be of one head. `layer` counts from the
  /// piece's first.
  [[nodiscard]] KVFERRY_HOST_DEVICE TileCells locate(const PlanView& plan, std::uint32_t layer,
                                                     std::uint32_t tile,
                                                     std::uint32_t count = 1) const {
    const PieceSide& side = direction == Direction::pack ? head.destination : head.source;
    const std::uint32_t page = first_page + tiles_per_page.split(tile);
    const std::uint64_t page_offset = plan.at<std::uint32_t>(side.table)[page - side.first_entry] *
                                      static_cast<std::uint64_t>(side.entry_stride);
    const std::uint64_t base = plan.at<std::uint64_t>(side.bases)[layer];
    const std::uint32_t index = static_cast<std::uint32_t>((base - pool) / kTileBytes) + tile;
    const std::uint64_t head_index = tiles_per_head.split(tile);
    const std::uint32_t first_row = page * side.rows_per_entry.value;
    const std::uint32_t layer_start = layer * head.rows.value * head.row_bytes.value;
    const auto byte_at = [&](std::uint32_t tiles) {
      const std::uint32_t whole = (page - first_page) * tiles_per_head.value + tiles;
      return layer_start +
             (has_whole_pages ? whole * kTileBytes : bytes_before(first_row, tiles * kTileBytes));
    };
    return {.first_tile = {.buffer = reinterpret_cast<std::byte*>(pool + page_offset),
                           .layout = layout,
                           .index = index},
            .counter = first_counter + page - first_page,
            .start = byte_at(tile),
            .stop = byte_at(tile + count),
            .cache_shift = head_index * static_cast<std::uint64_t>(cache_head_stride),
            .origin = base + page_offset + std::uint64_t{tile} * kTileBytes};
  }

 private:
  /// How many bytes one layer of `head` has before the byte `offset` past the start of `row`.
  [[nodiscard]] KVFERRY_HOST_DEVICE std::uint32_t bytes_before(std::uint32_t row,
                                                               std::uint32_t offset) const {
    row += head.row_bytes.split(offset);
    if (row < head.first_row) return 0;
    row -= head.first_row;
    const std::uint32_t run = head.run.value;
    std::uint32_t index = period.split(row) * run;
    index += row < run ? row : run;
    if (index < head.first_index) return 0;
    index -= head.first_index;
    if (index >= head.rows.value) return head.rows.value * head.row_bytes.value;
    return index * head.row_bytes.value + (row < run ? offset : 0);
  }
};

}  // namespace kvferry::detail::packing
