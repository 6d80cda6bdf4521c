#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "kvferry/keys.hpp"
#include "store/index/page.hpp"

namespace kvferry::detail::store {

/// Owns pages, by model, key and position. Open addressing lets it fetch all of a request's slots
/// at once, where a map of nodes would wait for memory three times a key.
class PageTable {
 public:
  [[nodiscard]] std::size_t size() const { return size_; }

  /// For the first `count` keys.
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

  /// The first slot from the hash's own that is empty, or has a page that `matches`.
  template <typename Matches>
  [[nodiscard]] std::size_t probe(std::uint64_t hash, const Matches& matches) const;
  [[nodiscard]] std::size_t find_bucket(std::uint64_t hash, const InternedModel* model,
                                        std::string_view key, std::size_t position) const;

  std::vector<Bucket> buckets_{64};
  std::size_t size_ = 0;
};

}  // namespace kvferry::detail::store
