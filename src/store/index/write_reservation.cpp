#include "store/index/write_reservation.hpp"

#include <algorithm>
#include <iterator>

namespace kvferry::detail::store {

Claim::Claim(Index& index, std::span<const Need> needs, Range tokens, Time stalled_before)
    : index_(&index), needs_(needs), tokens_(tokens), stalled_before_(stalled_before) {
  for (const Need& need : needs) whole_.push_back(index.catalogue.add(need.kind, need.cells));
}

bool Claim::stalled(const Part& part) const {
  return part.writers > 0 && part.claimed_at < stalled_before_;
}

void Claim::add_wish(Page& page, Wish wish) {
  const auto begun = std::ranges::find_if(page.parts, [&](const Part& part) {
    return part.shape == wish.shape && part.slot && !stalled(part);
  });
  if (begun != page.parts.end()) wish.begun = &*begun;
  // Others will want to join a part that is not full, and must find it by its shape.
  if (cuts_ == 1 || !wish.rows.full()) {
    wishes_.push_back(std::move(wish));
    return;
  }
  const Shape& whole = *wish.shape;
  const std::size_t each = (whole.cells.layers.size() + cuts_ - 1) / cuts_;
  for (std::span<const int> left = whole.cells.layers; !left.empty();) {
    const std::span<const int> layers = left.first(std::min(each, left.size()));
    wish.shape = index_->catalogue.add(
        whole.plane, {.layers = {layers.begin(), layers.end()}, .heads = whole.cells.heads});
    wishes_.push_back(wish);
    left = left.subspan(layers.size());
  }
}

void Claim::add_wishes(Page& page, std::uint32_t plane, const RowMask& rows) {
  const Need& need = needs_[plane];
  std::optional<std::vector<Patch>> open;
  for (const Part& part : page.parts) {
    const RowMask& taken = stalled(part) ? part.filled : part.claimed;
    if (part.shape->plane != need.kind || !taken.meets(rows)) continue;
    if (part.shape == whole_[plane] && taken.full()) return;
    if (!open) open.emplace().push_back({.cells = need.cells, .rows = rows});
    carve(*open, part.shape->cells, taken);
  }
  if (!open) {
    add_wish(page, {.plane = plane, .shape = whole_[plane], .rows = rows});
    return;
  }
  for (const Patch& patch : *open) {
    add_wish(page, {.plane = plane,
                    .shape = index_->catalogue.add(need.kind, patch.cells),
                    .rows = patch.rows,
                    .all_rows = patch.rows.count() == rows.count()});
  }
}

bool Claim::allocate() {
  const bool room = std::ranges::all_of(wishes_, [&](Wish& wish) {
    if (wish.begun == nullptr) wish.slot = index_->allocate(*wish.shape);
    return wish.begun != nullptr || wish.slot.has_value();
  });
  for (const Wish& wish : wishes_) {
    if (!room && wish.slot) index_->deallocate(*wish.shape, *wish.slot);
  }
  return room;
}

bool Claim::cut_finer() {
  std::uint64_t slots = 0;
  bool can_cut = false;
  for (const Wish& wish : wishes_) {
    slots += index_->slots_for(*wish.shape);
    can_cut = can_cut || (wish.rows.full() && wish.shape->cells.layers.size() > 1);
  }
  // With less to spare, a little more eviction is the smaller harm: whole parts make shorter plans.
  if (!can_cut || index_->free_slots() < 4 * slots) return false;
  cuts_ *= 2;
  return true;
}

void Claim::grant(Page& page, std::int64_t position, const Wish& wish) {
  Part& part = wish.begun != nullptr
                   ? *wish.begun
                   : page.parts.emplace_back(Part{.shape = wish.shape, .slot = wish.slot});
  if (part.record != 0) outdated.push_back(&part);
  part.claimed = part.claimed.with(wish.rows);
  if (part.writers++ == 0) part.claimed_at = now_;
  writes.push_back({.page = &page, .part = &part, .rows = wish.rows});

  const auto last = last_extent_.find(wish.shape);
  if (wish.all_rows && last != last_extent_.end()) {
    Extent& extent = extents[last->second];
    if (extent.rows.empty() && extent.first_page + std::ssize(extent.slots) == position) {
      extent.slots.push_back(*part.slot);
      return;
    }
  }
  last_extent_[wish.shape] = extents.size();
  extents.push_back({.plane = wish.plane,
                     .stored = wish.shape->cells,
                     .moved = wish.shape->cells,
                     .first_page = position,
                     .slots = {*part.slot},
                     .rows = wish.all_rows ? std::vector<Range>{} : wish.rows.stretches()});
}

Claim::Result Claim::add(Page& page, std::int64_t position) {
  wishes_.clear();
  for (std::uint32_t plane = 0; plane < needs_.size(); ++plane) {
    const RowMask rows = needs_[plane].rows(tokens_, position);
    if (!rows.empty()) add_wishes(page, plane, rows);
  }
  const auto joins = [](const Wish& wish) { return wish.begun != nullptr; };
  if (page.busy > 0 && std::ranges::any_of(wishes_, joins)) return Result::busy;
  if (!allocate()) return Result::no_room;
  for (const Wish& wish : wishes_) grant(page, position, wish);
  index_->settle(page);
  return Result::claimed;
}

std::uint64_t end_writes(Index& index, std::span<const Write> writes, bool written) {
  std::uint64_t bytes = 0;
  for (std::size_t i = 0; i < writes.size(); ++i) {
    const auto& [page, part, rows] = writes[i];
    bytes += part->shape->bytes / static_cast<std::uint64_t>(part->shape->rows) * rows.count();
    --part->writers;
    if (written) {
      part->filled = part->filled.with(rows);
    } else {
      part->claimed = part->claimed.without(rows);
    }
    if (i + 1 < writes.size() && writes[i + 1].page == page) continue;
    index.settle(*page);
    // From the first page to the last, so that a crash leaves a prefix on the disk.
    if (index.tiered() && page->unsaved > 0) index.to_save.add(*page);
  }
  return bytes;
}

}  // namespace kvferry::detail::store
