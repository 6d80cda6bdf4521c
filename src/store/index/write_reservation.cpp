#include "store/index/write_reservation.hpp"

#include <algorithm>
#include <iterator>
#include <set>

#include "layout/piece.hpp"
#include "store/schema/page_region.hpp"

namespace kvferry::detail::store {
namespace {

/// Whether one more page would make the planner cut the extent's layers, possibly within a tile.
bool fills_a_piece(const PartExtent& extent, const PartShape& shape) {
  const std::uint64_t layer_bytes =
      shape.row_bytes / shape.cells.layers.size() * static_cast<std::uint64_t>(shape.rows);
  return (extent.slots.size() + 1) * layer_bytes > kMaxPieceBytes;
}

}  // namespace

WriteReservation::WriteReservation(PageIndex& index, std::span<const PlaneDemand> demands,
                                   const SpanSelection& selection, Time stalled_before)
    : index_(&index),
      demands_(demands),
      tokens_(selection.tokens),
      pack_(selection.pack),
      stalled_before_(stalled_before) {
  for (const PlaneDemand& demand : demands)
    full_shapes_.push_back(index.interner.intern(demand.kind, demand.cells));
}

bool WriteReservation::stalled(const Part& part) const {
  return part.writers > 0 && part.reserved_at < stalled_before_;
}

void WriteReservation::propose(Page& page, PendingWrite pending) {
  auto parts = page.parts.near(pending.shape->cells);
  const auto existing = std::ranges::find_if(parts, [&](const Part& part) {
    return part.shape == pending.shape && part.slot && !stalled(part);
  });
  if (existing != parts.end()) pending.existing = &*existing;
  // Never split a partial write: other puts will add rows to the part, and find it by its shape.
  if (pending.existing != nullptr || !pending.rows.full()) {
    pending_writes_.push_back(std::move(pending));
    return;
  }
  if (layer_splits_ == 1) {
    propose_whole(std::move(pending));
    return;
  }
  const PartShape& full_shape = *pending.shape;
  const std::size_t layers_per_part =
      (full_shape.cells.layers.size() + layer_splits_ - 1) / layer_splits_;
  for (std::span<const int> left = full_shape.cells.layers; !left.empty();) {
    const std::span<const int> layers = left.first(std::min(layers_per_part, left.size()));
    pending.shape = index_->interner.intern(
        full_shape.plane,
        {.layers = {layers.begin(), layers.end()}, .heads = full_shape.cells.heads});
    propose_whole(pending);
    left = left.subspan(layers.size());
  }
}

void WriteReservation::propose_whole(PendingWrite pending) {
  if (pack_ && pending.shape->as_packed != nullptr) pending.shape = pending.shape->as_packed;
  pending_writes_.push_back(std::move(pending));
}

void WriteReservation::propose_plane(Page& page, std::uint32_t plane, const RowMask& rows) {
  const PlaneDemand& demand = demands_[plane];
  std::optional<std::vector<PageRegion>> missing;
  for (const Part& part : page.parts.near(demand.cells)) {
    const RowMask& unavailable = stalled(part) ? part.filled : part.reserved;
    if (part.shape->plane != demand.kind || part.overdue || !unavailable.intersects(rows)) continue;
    const PartShape* full = full_shapes_[plane];
    if ((part.shape == full || part.shape == full->as_packed) && unavailable.full()) return;
    if (!missing) missing.emplace().push_back({.cells = demand.cells, .rows = rows});
    extract_overlap(*missing, part.shape->cells, unavailable);
  }
  if (!missing) {
    propose(page, {.plane = plane, .shape = full_shapes_[plane], .rows = rows});
    return;
  }
  for (const PageRegion& region : *missing) {
    propose(page, {.plane = plane,
                   .shape = index_->interner.intern(demand.kind, region.cells),
                   .rows = region.rows,
                   .all_rows = region.rows.count() == rows.count()});
  }
}

bool WriteReservation::allocate_pending() {
  const bool room = std::ranges::all_of(pending_writes_, [&](PendingWrite& pending) {
    if (pending.existing == nullptr) pending.slot = index_->allocate(*pending.shape);
    return pending.existing != nullptr || pending.slot.has_value();
  });
  for (const PendingWrite& pending : pending_writes_) {
    if (!room && pending.slot) index_->deallocate(*pending.shape, *pending.slot);
  }
  return room;
}

bool WriteReservation::split_finer() {
  std::uint64_t slots = 0;
  bool can_split = false;
  for (const PendingWrite& pending : pending_writes_) {
    slots += index_->slots_for(*pending.shape);
    can_split = can_split || (pending.rows.full() && pending.shape->cells.layers.size() > 1);
  }
  // With little free room, prefer to evict some more, since unsplit parts make shorter plans.
  if (!can_split || index_->free_slots() < 4 * slots) return false;
  layer_splits_ *= 2;
  return true;
}

void WriteReservation::reserve(Page& page, std::int64_t position, const PendingWrite& pending) {
  Part& part = pending.existing != nullptr
                   ? *pending.existing
                   : page.parts.add({.shape = pending.shape, .slot = pending.slot});
  index_->drop_record(part);  // It would lack the new rows.
  part.reserved = part.reserved.union_with(pending.rows);
  if (part.writers++ == 0) part.reserved_at = now_;
  index_->refresh_part(page, part);
  writes.push_back({.page = &page, .part = &part, .rows = pending.rows});

  const auto last = last_extent_.find(pending.shape);
  if (pending.all_rows && last != last_extent_.end()) {
    PartExtent& extent = extents[last->second];
    if (extent.rows.empty() && extent.first_page + std::ssize(extent.slots) == position &&
        !(extent.packed && fills_a_piece(extent, *pending.shape))) {
      extent.slots.push_back(*part.slot);
      return;
    }
  }
  last_extent_[pending.shape] = extents.size();
  extents.push_back({.plane = pending.plane,
                     .stored = pending.shape->cells,
                     .copied = pending.shape->cells,
                     .first_page = position,
                     .slots = {*part.slot},
                     .rows = pending.all_rows ? std::vector<Range>{} : pending.rows.ranges(),
                     .packed = pending.shape->packed.has_value()});
}

bool WriteReservation::add(Page& page, std::int64_t position) {
  pending_writes_.clear();
  for (std::uint32_t plane = 0; plane < demands_.size(); ++plane) {
    const RowMask rows = demands_[plane].rows(tokens_, position);
    if (!rows.empty()) propose_plane(page, plane, rows);
  }
  if (!allocate_pending()) return false;
  for (const PendingWrite& pending : pending_writes_) reserve(page, position, pending);
  return true;
}

std::uint64_t end_writes(PageIndex& index, std::span<const ReservedWrite> writes,
                         const CopyOutcome& outcome) {
  const std::set<std::uint32_t> overflowed(outcome.overflowed.begin(), outcome.overflowed.end());
  std::uint64_t bytes = 0;
  for (const auto& [page, part, rows] : writes) {
    const bool fitted = !overflowed.contains(*part->slot);
    if (fitted) bytes += part->shape->row_bytes * rows.count();
    --part->writers;
    if (outcome.copied && fitted) {
      part->filled = part->filled.union_with(rows);
    } else {
      part->reserved = part->reserved.difference(rows);
    }
    part->shared_at = {};
    index.refresh_part(*page, *part);
    // Pages are queued from first to last, so that a slow tier or a crash leaves a prefix.
    index.queue_for_tiers(*page);
  }
  return bytes;
}

}  // namespace kvferry::detail::store
