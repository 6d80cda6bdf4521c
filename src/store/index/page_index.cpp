#include "store/index/page_index.hpp"

#include <algorithm>
#include <ranges>
#include <utility>

#include "store/schema/host_pool.hpp"

namespace kvferry::detail::store {

PageIndex::PageIndex(const IndexOptions& options)
    : interner(options.page_tokens),
      options_(options),
      slot_bytes_(slot_bytes_for(options.pool_bytes)),
      slots_(options.pool_bytes / slot_bytes_),
      allocator_(static_cast<std::uint32_t>(slots_)) {}

PageChain PageIndex::add_and_hold(const InternedModel* model, const PageKeys& keys,
                                  std::size_t count) {
  PageChain chain = pages.find(model, keys, count);
  for (std::size_t i = 0; i < count; ++i) {
    if (chain[i] != nullptr) continue;
    chain[i] = &pages.find_or_add(model, keys[i], i);
    chain[i]->parent_hash = i == 0 ? 0 : chain[i - 1]->hash;
  }
  hold(chain);
  return chain;
}

void PageIndex::hold(const PageChain& chain) {
  for (Page* page : chain) {
    if (page == nullptr || page->holds++ > 0) continue;
    pool_lru.remove(*page);
    disk_lru.remove(*page);
  }
}

void PageIndex::drop_holds(const PageChain& chain) {
  if (options_.has_disk || options_.has_cluster) note_use(chain);
  for (Page* page : std::views::reverse(chain)) {
    if (page != nullptr && --page->holds == 0) on_unheld(*page);
  }
}

void PageIndex::note_use(const PageChain& chain) {
  const Time shared_before = Clock::now() - kShareAgainAfter;
  const Page* last_saved = nullptr;
  for (Page* page : chain) {
    if (page == nullptr || page->purged) continue;
    if (options_.has_disk && page->unsaved_parts > 0) save_queue.push(*page);
    if (options_.has_cluster && page->offered_at < shared_before && page->readable_parts > 0)
      share_queue.push(*page);
    if (options_.has_disk && page->saved_parts > 0) last_saved = page;
  }
  if (last_saved == nullptr) return;
  // One record is enough: recovery counts a page as used whenever a later one of its prefix was.
  const auto parts = last_saved->parts.all();
  const auto saved = std::ranges::find_if(parts, [](const Part& p) { return p.record_id != 0; });
  if (saved != parts.end() && (used_records.empty() || used_records.back() != (*saved).record_id))
    used_records.push_back((*saved).record_id);
}

void PageIndex::end_io(Page& page) {
  if (--page.io_count == 0 && page.holds == 0) on_unheld(page);
}

void PageIndex::on_unheld(Page& page) {
  if (page.purged) {
    if (page.io_count == 0) evict(page);
    return;
  }
  if (page.resident_parts > 0) pool_lru.add(page);
  if (options_.has_disk) disk_lru.add(page);
  if (page.cluster_only_parts == 0) {
    erase_if_empty(page);
    return;
  }
  for (Part& part : page.parts.all()) part.only_in_cluster = part.only_in_cluster && part.loading;
  refresh_page(page);
}

std::optional<std::uint32_t> PageIndex::allocate(const PartShape& shape) {
  const std::optional<std::uint32_t> slot = allocator_.allocate(slots_for(shape));
  if (slot) slots_in_use_ += slots_for(shape);
  return slot;
}

void PageIndex::deallocate(const PartShape& shape, std::uint32_t slot) {
  allocator_.deallocate(slot, static_cast<std::uint32_t>(slots_for(shape)));
  slots_in_use_ -= slots_for(shape);
}

bool PageIndex::evict_oldest() {
  Page* page = pool_lru.oldest();
  while (page != nullptr && page->io_count > 0) page = page->pool_lru_hook.newer;
  if (page == nullptr) return false;
  ++stats.evicted_pages;
  if (options_.has_disk && page->unsaved_parts > 0) ++stats.unsaved_pages;
  if (decltype(share_queue)::has(*page) && page->offered_at == Time{}) ++stats.unshared_pages;
  evict(*page);
  return true;
}

// Adding -1 to an unsigned count wraps around, and so subtracts.
void PageIndex::count(Page& page, const Part& part, std::int32_t sign) const {
  const PartCounts& counted = part.counted;
  const auto one = static_cast<std::uint32_t>(sign);
  const auto times = static_cast<std::uint64_t>(std::int64_t{sign});
  if (counted.resident) page.resident_parts += one;
  if (counted.readable) page.readable_parts += one;
  if (counted.absent) page.absent_parts += one;
  if (counted.unsaved) page.unsaved_parts += one;
  if (counted.only_in_cluster) page.cluster_only_parts += one;
  if (counted.disk_bytes > 0) page.saved_parts += one;
  if (counted.full) page.full_parts_signature += times * part.shape->tag;
  if (counted.resident)
    page.model->usage.host_bytes += times * slots_for(*part.shape) * slot_bytes_;
  page.model->usage.disk_bytes += times * counted.disk_bytes;
}

void PageIndex::refresh_part(Page& page, Part& part) {
  count(page, part, -1);
  if (part.slot && part.reserved.empty()) deallocate(*part.shape, *std::exchange(part.slot, {}));
  const bool resident = part.slot.has_value();
  const bool saved = part.record_id != 0;
  if (resident || saved || part.only_in_cluster || part.loading) {
    part.counted = {.resident = resident,
                    .readable = resident && !part.filled.empty(),
                    .absent = !resident,
                    .full = part.filled.full(),
                    .unsaved = resident && !saved && part.writers == 0 && !page.purged,
                    .only_in_cluster = part.only_in_cluster,
                    .disk_bytes = saved ? part.record_bytes : 0};
    count(page, part, 1);
  } else {
    page.parts.remove(part);
  }
  if (page.resident_parts == 0) pool_lru.remove(page);
  if (page.resident_parts == 0 || page.purged) {
    save_queue.remove(page);
    share_queue.remove(page);
  }
  update_tiers(page);
}

void PageIndex::update_tiers(Page& page) {
  const PageTiers now{.host = page.readable_parts > 0 && !page.purged,
                      .disk = page.saved_parts > 0 && !page.purged};
  if (now == page.tiers) return;
  const PageTiers before = std::exchange(page.tiers, now);
  ModelUsage& usage = page.model->usage;
  usage.host_pages = usage.host_pages + (now.host ? 1 : 0) - (before.host ? 1 : 0);
  usage.disk_pages = usage.disk_pages + (now.disk ? 1 : 0) - (before.disk ? 1 : 0);
  events.record(page, before);
}

void PageIndex::refresh_page(Page& page) {
  auto parts = page.parts.all();
  for (auto next = parts.begin(); next != parts.end();) refresh_part(page, *next++);
  erase_if_empty(page);
}

void PageIndex::queue_for_tiers(Page& page) {
  queue_for_disk(page);
  if (options_.has_cluster && page.tiers.host) share_queue.push(page);
}

void PageIndex::queue_for_disk(Page& page) {
  if (options_.has_disk && page.tiers.host) save_queue.push(page);
}

void PageIndex::drop_record(Part& part) {
  if (part.record_id == 0) return;
  dropped_records.push_back(std::exchange(part.record_id, 0));
  stats.disk_bytes_in_use -= part.record_bytes;
}

void PageIndex::evict(Page& page) {
  for (Part& part : page.parts.all()) {
    if (part.slot) deallocate(*part.shape, *std::exchange(part.slot, {}));
    part.only_in_cluster = false;
  }
  refresh_page(page);
}

void PageIndex::erase_if_empty(Page& page) {
  if (!page.parts.empty() || page.holds > 0 || page.io_count > 0) return;
  disk_lru.remove(page);
  pages.erase(page);
}

}  // namespace kvferry::detail::store
