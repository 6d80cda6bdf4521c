#include "runtime/os/memory_limit.hpp"

#include <algorithm>
#include <fstream>
#include <string>

namespace kvferry::detail {

std::optional<std::uint64_t> memory_limit(const std::filesystem::path& root) {
  std::optional<std::uint64_t> lowest;
  std::ifstream groups(root / "proc/self/cgroup");
  std::string id;
  std::string controllers;
  std::string own;
  while (std::getline(groups, id, ':') && std::getline(groups, controllers, ':') &&
         std::getline(groups, own)) {
    const char* name = controllers.empty() ? "memory.max" : "memory.limit_in_bytes";
    for (auto group = std::filesystem::path(own).relative_path();; group = group.parent_path()) {
      std::uint64_t limit = 0;  // An unlimited group has "max".
      if (std::ifstream(root / "sys/fs/cgroup" / controllers / group / name) >> limit)
        lowest = std::min(lowest.value_or(limit), limit);
      if (group.empty()) break;
    }
  }
  return lowest;
}

}  // namespace kvferry::detail
