// The hash table that owns the pages and finds them by key.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "kvferry/keys.hpp"
#include "store/index/page.hpp"

namespace kvferry::detail::store {

/// Maps a model, key and position to a page. With open addressing, a lookup can prefetch the
/// buckets of all its keys at once; a node-based map would miss the cache three times per key.
class PageTable {
 public:
  [[nodiscard]] std::size_t size() const { return size_; }

  /// The pages of the first `count` keys. A null `model` has no pages.
  [[nodiscard]] PageChain find(const InternedModel* model, const PageKeys& keys,
                               std::size_t count) const;
  [[nodiscard]] std::vector<Page*> all_of(const InternedModel* model) const;
  Page& find_or_add(const InternedModel* model, std::string_view key, std::size_t position);
  void erase(const Page& page);

 private:
  struct Bucket {
    std::uint64_t hash = 0;
    std::unique_ptr<Page> page;
  };

  /// Probes linearly from the hash's home bucket. Returns the first bucket that is empty, or whose
  /// page has this hash and `matches`.
  template <typename Matches>
  [[nodiscard]] std::size_t probe(std::uint64_t hash, const Matches& matches) const;
  [[nodiscard]] std::size_t find_bucket(std::uint64_t hash, const InternedModel* model,
                                        std::string_view key, std::size_t position) const;

  std::vector<Bucket> buckets_{64};  ///< The size is a power of two.
  std::size_t size_ = 0;
};

}  // namespace kvferry::detail::store
