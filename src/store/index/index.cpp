#include "store/index/index.hpp"

#include <ranges>
#include <utility>

#include "store/schema/pool.hpp"

namespace kvferry::detail::store {

Index::Index(std::int64_t page_tokens, std::uint64_t pool_bytes, bool tiered)
    : catalogue(page_tokens),
      tiered_(tiered),
      slot_bytes_(slot_bytes_for(pool_bytes)),
      slots_(pool_bytes / slot_bytes_),
      free_(static_cast<std::uint32_t>(slots_)) {}

Chain Index::hold_all(const Model* model, const PageKeys& keys, std::size_t count) {
  Chain chain = pages.find(model, keys, count);
  for (std::size_t i = 0; i < count; ++i) {
    if (chain[i] != nullptr) continue;
    chain[i] = &pages.find_or_add(model, keys[i], i);
    chain[i]->parent = i == 0 ? 0 : chain[i - 1]->hash;
  }
  hold(chain);
  return chain;
}

void Index::hold(const Chain& chain) {
  for (Page* page : chain) {
    if (page == nullptr || page->holds++ > 0) continue;
    in_pool.remove(*page);
    for_tier.remove(*page);
  }
}

void Index::let_go(const Chain& chain) {
  for (Page* page : std::views::reverse(chain)) {
    if (page == nullptr || --page->holds > 0) continue;
    if (page->purged) {
      evict(*page);
      continue;
    }
    if (page->resident > 0) in_pool.add(*page);
    if (tiered_) for_tier.add(*page);
    page->owed = tiered_;
    erase_if_empty(*page);
  }
}

std::optional<std::uint32_t> Index::allocate(const Shape& shape) {
  const std::optional<std::uint32_t> slot = free_.take(slots_for(shape));
  if (slot) slots_in_use_ += slots_for(shape);
  return slot;
}

void Index::deallocate(const Shape& shape, std::uint32_t slot) {
  free_.give(slot, static_cast<std::uint32_t>(slots_for(shape)));
  slots_in_use_ -= slots_for(shape);
}

void Index::settle(Page& page) {
  page.signature = page.resident = page.absent = page.unsaved = 0;
  for (auto part = page.parts.begin(); part != page.parts.end();) {
    if (part->slot && part->claimed.empty())
      deallocate(*part->shape, *std::exchange(part->slot, {}));
    if (!part->slot && part->record == 0) {
      part = page.parts.erase(part);
      continue;
    }
    ++(part->slot ? page.resident : page.absent);
    if (part->filled.full()) page.signature += part->shape->tag;
    if (part->record == 0 && part->writers == 0 && !page.purged) ++page.unsaved;
    ++part;
  }
  if (page.resident == 0) in_pool.remove(page);
  if (page.unsaved == 0) to_save.remove(page);
  erase_if_empty(page);
}

void Index::evict(Page& page) {
  for (Part& part : page.parts) {
    if (part.slot) deallocate(*part.shape, *std::exchange(part.slot, {}));
  }
  settle(page);
}

void Index::erase_if_empty(Page& page) {
  if (!page.parts.empty() || page.holds > 0 || page.busy > 0) return;
  for_tier.remove(page);
  pages.erase(page);
}

}  // namespace kvferry::detail::store
