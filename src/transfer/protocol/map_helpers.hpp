// Look-ups in the standard maps that hold the protocol's state.
#pragma once

#include <vector>

namespace kvferry::detail {

/// The value at `key`, or null.
template <typename Map>
auto* find_in(Map& map, const typename Map::key_type& key) {
  const auto found = map.find(key);
  return found == map.end() ? nullptr : &found->second;
}

/// A copy of the keys, for a loop that may erase.
template <typename Map>
std::vector<typename Map::key_type> keys_of(const Map& map) {
  std::vector<typename Map::key_type> keys;
  keys.reserve(map.size());
  for (const auto& entry : map) keys.push_back(entry.first);
  return keys;
}

}  // namespace kvferry::detail
