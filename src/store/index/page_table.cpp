#include "store/index/page_table.hpp"

#include <utility>

#include "store/schema/digests.hpp"

namespace kvferry::detail::store {

template <typename Matches>
std::size_t PageTable::probe(std::uint64_t hash, const Matches& matches) const {
  const std::size_t mask = buckets_.size() - 1;
  std::size_t i = hash & mask;
  while (buckets_[i].page && (buckets_[i].hash != hash || !matches(*buckets_[i].page)))
    i = (i + 1) & mask;
  return i;
}

std::size_t PageTable::find_bucket(std::uint64_t hash, const InternedModel* model,
                                   std::string_view key, std::size_t position) const {
  return probe(hash, [&](const Page& page) {
    return page.model == model && page.position == position && page.key == key && !page.purged;
  });
}

PageChain PageTable::find(const InternedModel* model, const PageKeys& keys,
                          std::size_t count) const {
  PageChain chain(count);
  if (model == nullptr) return chain;
  // Each pass prefetches what the next one reads: first buckets, then pages, then keys.
  std::vector<std::uint64_t> hashes(count);
  for (std::size_t i = 0; i < count; ++i) {
    hashes[i] = xxh64(keys[i], model->seed + i);
    __builtin_prefetch(&buckets_[hashes[i] & (buckets_.size() - 1)]);
  }
  for (std::size_t i = 0; i < count; ++i) {
    chain[i] = buckets_[probe(hashes[i], [](const Page&) { return true; })].page.get();
    if (chain[i] == nullptr) continue;
    __builtin_prefetch(chain[i]);
    __builtin_prefetch(&chain[i]->pool_lru_hook);
    __builtin_prefetch(&chain[i]->disk_lru_hook.linked);
  }
  for (const Page* page : chain) {
    if (page != nullptr) __builtin_prefetch(page->key.data());
  }
  for (std::size_t i = 0; i < count; ++i) {
    if (chain[i] != nullptr)
      chain[i] = buckets_[find_bucket(hashes[i], model, keys[i], i)].page.get();
  }
  return chain;
}

std::vector<Page*> PageTable::all_of(const InternedModel* model) const {
  std::vector<Page*> found;
  for (const Bucket& bucket : buckets_) {
    if (bucket.page && bucket.page->model == model) found.push_back(bucket.page.get());
  }
  return found;
}

Page& PageTable::find_or_add(const InternedModel* model, std::string_view key,
                             std::size_t position) {
  if (2 * (size_ + 1) > buckets_.size()) {
    for (Bucket& bucket : std::exchange(buckets_, std::vector<Bucket>(2 * buckets_.size()))) {
      if (!bucket.page) continue;
      const std::size_t target = probe(bucket.hash, [](const Page&) { return false; });
      buckets_[target] = std::move(bucket);
    }
  }
  const std::uint64_t hash = xxh64(key, model->seed + position);
  Bucket& bucket = buckets_[find_bucket(hash, model, key, position)];
  if (!bucket.page) {
    bucket = {.hash = hash,
              .page = std::make_unique<Page>(Page{.key = std::string(key),
                                                  .model = model,
                                                  .position = static_cast<std::uint32_t>(position),
                                                  .hash = hash})};
    ++size_;
  }
  return *bucket.page;
}

// Backward-shift deletion: later entries move into the hole, so that no probe stops early there.
void PageTable::erase(const Page& page) {
  const std::size_t mask = buckets_.size() - 1;
  std::size_t hole = probe(page.hash, [&](const Page& other) { return &other == &page; });
  buckets_[hole] = {};
  --size_;
  for (std::size_t i = (hole + 1) & mask; buckets_[i].page; i = (i + 1) & mask) {
    if (((i - buckets_[i].hash) & mask) < ((i - hole) & mask)) continue;
    buckets_[std::exchange(hole, i)] = std::move(buckets_[i]);
  }
}

}  // namespace kvferry::detail::store
