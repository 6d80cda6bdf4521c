#include "store/index/page_table.hpp"

#include <utility>

#include "store/schema/digests.hpp"

namespace kvferry::detail::store {

template <typename Matches>
std::size_t PageTable::probe(std::uint64_t hash, const Matches& matches) const {
  const std::size_t mask = slots_.size() - 1;
  std::size_t i = hash & mask;
  while (slots_[i].page && (slots_[i].hash != hash || !matches(*slots_[i].page)))
    i = (i + 1) & mask;
  return i;
}

std::size_t PageTable::place_of(std::uint64_t hash, const Model* model, std::string_view key,
                                std::size_t position) const {
  return probe(hash, [&](const Page& page) {
    return page.model == model && page.position == position && page.key == key && !page.purged;
  });
}

Chain PageTable::find(const Model* model, const PageKeys& keys, std::size_t count) const {
  Chain chain(count);
  if (model == nullptr) return chain;
  // Each pass asks for the memory that the next will read: slots, pages, keys.
  std::vector<std::uint64_t> hashes(count);
  for (std::size_t i = 0; i < count; ++i) {
    hashes[i] = xxh64(keys[i], model->seed + i);
    __builtin_prefetch(&slots_[hashes[i] & (slots_.size() - 1)]);
  }
  for (std::size_t i = 0; i < count; ++i) {
    chain[i] = slots_[probe(hashes[i], [](const Page&) { return true; })].page.get();
    if (chain[i] == nullptr) continue;
    __builtin_prefetch(chain[i]);
    __builtin_prefetch(&chain[i]->host);
    __builtin_prefetch(&chain[i]->disk.linked);
  }
  for (const Page* page : chain) {
    if (page != nullptr) __builtin_prefetch(page->key.data());
  }
  for (std::size_t i = 0; i < count; ++i) {
    if (chain[i] != nullptr) chain[i] = slots_[place_of(hashes[i], model, keys[i], i)].page.get();
  }
  return chain;
}

std::vector<Page*> PageTable::all_of(const Model* model) const {
  std::vector<Page*> found;
  for (const Slot& slot : slots_) {
    if (slot.page && slot.page->model == model) found.push_back(slot.page.get());
  }
  return found;
}

Page& PageTable::find_or_add(const Model* model, std::string_view key, std::size_t position) {
  if (2 * (size_ + 1) > slots_.size()) {
    for (Slot& slot : std::exchange(slots_, std::vector<Slot>(2 * slots_.size()))) {
      if (!slot.page) continue;
      const std::size_t place = probe(slot.hash, [](const Page&) { return false; });
      slots_[place] = std::move(slot);
    }
  }
  const std::uint64_t hash = xxh64(key, model->seed + position);
  Slot& slot = slots_[place_of(hash, model, key, position)];
  if (!slot.page) {
    slot = {.hash = hash,
            .page = std::make_unique<Page>(Page{.key = std::string(key),
                                                .model = model,
                                                .position = static_cast<std::uint32_t>(position),
                                                .hash = hash})};
    ++size_;
  }
  return *slot.page;
}

// Later slots of the same run move up, so that no probe stops short at the hole.
void PageTable::erase(const Page& page) {
  const std::size_t mask = slots_.size() - 1;
  std::size_t hole = probe(page.hash, [&](const Page& other) { return &other == &page; });
  slots_[hole] = {};
  --size_;
  for (std::size_t i = (hole + 1) & mask; slots_[i].page; i = (i + 1) & mask) {
    if (((i - slots_[i].hash) & mask) < ((i - hole) & mask)) continue;
    slots_[std::exchange(hole, i)] = std::move(slots_[i]);
  }
}

}  // namespace kvferry::detail::store
