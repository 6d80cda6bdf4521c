#include "copy/page_packing.hpp"

#include <algorithm>
#include <iterator>

namespace kvferry::detail::packing {
namespace {

/// Drops the piece's outermost axis, which is that of the heads.
void narrow_to_first_head(Piece& piece, std::uint32_t heads) {
  piece.row_bytes = piece.axis_bytes[0];
  piece.bytes /= heads;
  --piece.axes;
  const auto drop_first = [](auto& items) {
    std::shift_left(std::begin(items), std::end(items), 1);
  };
  drop_first(piece.axis_bytes);
  drop_first(piece.source.axis_strides);
  drop_first(piece.destination.axis_strides);
}

}  // namespace

void PagePacking::add(const Plan& plan, std::uint32_t piece, Direction direction, Layout layout,
                      std::int64_t cell_bytes, const std::byte* pool, std::uint32_t first_counter) {
  const Piece& whole = plan.view().piece(piece);
  const bool packs = direction == Direction::pack;
  const PieceSide& cache = packs ? whole.source : whole.destination;
  const std::uint32_t page_rows = (packs ? whole.destination : whole.source).rows_per_entry.value;
  const auto heads = static_cast<std::uint32_t>(whole.row_bytes.value / cell_bytes);
  const std::int64_t tiles_per_head = page_rows * cell_bytes / kTileBytes;
  const std::uint32_t first_page = PlanView::global_row(whole, 0) / page_rows;
  const std::uint32_t last_page = PlanView::global_row(whole, whole.rows.value - 1) / page_rows;

  pieces_.resize(plan.view().pieces);
  PackedPiece& packed = pieces_[piece];
  packed = {.head = whole,
            .layout = layout,
            .direction = direction,
            .cache_head_stride = heads > 1 ? cache.axis_strides[0] : 0,
            .pool = reinterpret_cast<std::uintptr_t>(pool),
            .period = Divider::by(whole.period),
            .tiles_per_head = Divider::by(tiles_per_head),
            .tiles_per_page = Divider::by(heads * tiles_per_head),
            .first_page = first_page,
            .pages = last_page + 1 - first_page,
            .first_counter = first_counter,
            .has_whole_pages = whole.rows.value == (last_page + 1 - first_page) * page_rows};
  if (heads > 1) narrow_to_first_head(packed.head, heads);
  direction_ = direction;
  if (packs) counters_ = std::max(counters_, first_counter + packed.pages);
  bytes_ += whole.bytes;
}

}  // namespace kvferry::detail::packing
