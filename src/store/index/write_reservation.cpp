#include "store/index/write_reservation.hpp"

#include <algorithm>
#include <iterator>

#include "store/schema/page_region.hpp"

namespace kvferry::detail::store {

WriteReservation::WriteReservation(PageIndex& index, std::span<const PlaneDemand> demands,
                                   Range tokens, Time stalled_before)
    : index_(&index), demands_(demands), tokens_(tokens), stalled_before_(stalled_before) {
  for (const PlaneDemand& demand : demands)
    full_shapes_.push_back(index.interner.intern(demand.kind, demand.cells));
}

bool WriteReservation::stalled(const Part& part) const {
  return part.writers > 0 && part.reserved_at < stalled_before_;
}

void WriteReservation::propose(Page& page, PendingWrite pending) {
  const auto existing = std::ranges::find_if(page.parts, [&](const Part& part) {
    return part.shape == pending.shape && part.slot && !stalled(part);
  });
  if (existing != page.parts.end()) pending.existing = &*existing;
  // Never split a partial write: other puts will add rows to the part, and find it by its shape.
  if (layer_splits_ == 1 || !pending.rows.full()) {
    pending_writes_.push_back(std::move(pending));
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
    pending_writes_.push_back(pending);
    left = left.subspan(layers.size());
  }
}

void WriteReservation::propose_plane(Page& page, std::uint32_t plane, const RowMask& rows) {
  const PlaneDemand& demand = demands_[plane];
  std::optional<std::vector<PageRegion>> missing;
  for (const Part& part : page.parts) {
    const RowMask& unavailable = stalled(part) ? part.filled : part.reserved;
    if (part.shape->plane != demand.kind || !unavailable.intersects(rows)) continue;
    if (part.shape == full_shapes_[plane] && unavailable.full()) return;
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
                   : page.parts.emplace_back(Part{.shape = pending.shape, .slot = pending.slot});
  if (part.record_id != 0) stale_records.push_back(&part);
  part.reserved = part.reserved.union_with(pending.rows);
  if (part.writers++ == 0) part.reserved_at = now_;
  writes.push_back({.page = &page, .part = &part, .rows = pending.rows});

  const auto last = last_extent_.find(pending.shape);
  if (pending.all_rows && last != last_extent_.end()) {
    PartExtent& extent = extents[last->second];
    if (extent.rows.empty() && extent.first_page + std::ssize(extent.slots) == position) {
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
                     .rows = pending.all_rows ? std::vector<Range>{} : pending.rows.ranges()});
}

WriteReservation::Result WriteReservation::add(Page& page, std::int64_t position) {
  pending_writes_.clear();
  for (std::uint32_t plane = 0; plane < demands_.size(); ++plane) {
    const RowMask rows = demands_[plane].rows(tokens_, position);
    if (!rows.empty()) propose_plane(page, plane, rows);
  }
  const auto joins_existing = [](const PendingWrite& pending) {
    return pending.existing != nullptr;
  };
  if (page.io_count > 0 && std::ranges::any_of(pending_writes_, joins_existing))
    return Result::wait_for_io;
  if (!allocate_pending()) return Result::no_room;
  for (const PendingWrite& pending : pending_writes_) reserve(page, position, pending);
  index_->refresh_page(page);
  return Result::reserved;
}

std::uint64_t end_writes(PageIndex& index, std::span<const ReservedWrite> writes, bool written) {
  std::uint64_t bytes = 0;
  for (std::size_t i = 0; i < writes.size(); ++i) {
    const auto& [page, part, rows] = writes[i];
    bytes += part->shape->bytes / static_cast<std::uint64_t>(part->shape->rows) * rows.count();
    --part->writers;
    if (written) {
      part->filled = part->filled.union_with(rows);
    } else {
      part->reserved = part->reserved.difference(rows);
    }
    if (i + 1 < writes.size() && writes[i + 1].page == page) continue;
    index.refresh_page(*page);
    // Pages are queued from first to last, so that a crash leaves a prefix on the disk.
    if (index.tiered() && page->unsaved_parts > 0) index.save_queue.add(*page);
  }
  return bytes;
}

}  // namespace kvferry::detail::store
