#pragma once

#include <cstddef>
#include <deque>
#include <string>
#include <unordered_map>
#include <utility>

namespace kvferry::detail {

/// A map that keeps only the last 16,384 keys inserted, so that the reuse of a key is noticed in
/// bounded memory.
template <typename Value>
class RecentKeys {
 public:
  static constexpr std::size_t kCapacity = 16384;

  Value* find(const std::string& key) {
    const auto found = values_.find(key);
    return found == values_.end() ? nullptr : &found->second;
  }

  /// Returns false, and keeps the old value, if the key is already present.
  bool insert(const std::string& key, Value value) {
    const auto [entry, fresh] = values_.emplace(key, std::move(value));
    if (!fresh) return false;
    order_.push_back(&entry->first);
    if (order_.size() > kCapacity) {
      values_.erase(values_.find(*order_.front()));
      order_.pop_front();
    }
    return true;
  }

 private:
  std::unordered_map<std::string, Value> values_;
  std::deque<const std::string*> order_;
};

}  // namespace kvferry::detail
