#include "store/claim.hpp"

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

void Claim::add_wishes(Page& page, std::uint32_t plane, const RowMask& rows) {
  const auto wish_for = [&](const Shape* shape) {
    const auto begun = std::ranges::find_if(
        page.parts, [&](const Part& part) { return part.shape == shape && !stalled(part); });
    wishes_.push_back({.plane = plane,
                       .shape = shape,
                       .rows = rows,
                       .begun = begun == page.parts.end() ? nullptr : &*begun});
  };
  std::optional<std::vector<Cells>> open;
  for (const Part& part : page.parts) {
    if (part.shape->plane != needs_[plane].kind) continue;
    if (!(stalled(part) ? part.filled : part.claimed).covers(rows)) continue;
    if (part.shape == whole_[plane]) return;
    if (!open) open = {needs_[plane].cells};
    carve(*open, part.shape->cells);
  }
  if (!open) {
    wish_for(whole_[plane]);
    return;
  }
  for (const Cells& cells : *open) wish_for(index_->catalogue.add(needs_[plane].kind, cells));
}

bool Claim::allocate() {
  const bool room = std::ranges::all_of(wishes_, [&](Wish& wish) {
    if (wish.begun != nullptr && wish.begun->slot) return true;
    wish.slot = index_->allocate(*wish.shape);
    return wish.slot.has_value();
  });
  for (const Wish& wish : wishes_) {
    if (!room && wish.slot) index_->deallocate(*wish.shape, *wish.slot);
  }
  return room;
}

void Claim::grant(Page& page, std::int64_t position, const Wish& wish) {
  Part& part = wish.begun != nullptr ? *wish.begun : page.parts.emplace_back();
  if (part.record != 0) outdated.push_back(&part);
  if (wish.slot) {
    // A part that only the tier has cannot be added to, so it starts afresh.
    part.shape = wish.shape;
    part.slot = wish.slot;
    part.filled = part.claimed = {};
  }
  const RowMask rows = wish.rows.without(part.claimed);
  part.claimed = part.claimed.with(rows);
  if (part.writers++ == 0) part.claimed_at = now_;
  writes.push_back({.page = &page, .part = &part, .rows = rows});

  const bool all_own = rows.count() == wish.rows.count();
  const auto last = last_extent_.find(wish.shape);
  if (all_own && last != last_extent_.end()) {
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
                     .rows = all_own ? std::vector<Range>{} : rows.stretches()});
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
    if (i + 1 == writes.size() || writes[i + 1].page != page) index.settle(*page);
  }
  return bytes;
}

}  // namespace kvferry::detail::store
