#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace kvferry::detail {

/// The lowest memory limit of this process's cgroup, of version 1 or 2, and of its ancestors.
/// `root` is where to find /proc and /sys.
std::optional<std::uint64_t> memory_limit(const std::filesystem::path& root = "/");

}  // namespace kvferry::detail
