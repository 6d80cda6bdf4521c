// Memory that several processes map. It has no name in any file system, so a crash cannot leave it
// behind.
#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime/os/unique_fd.hpp"

namespace kvferry::detail {

/// Physical memory is committed as it is first written. `label` shows in /proc.
UniqueFd create_shared_file(const char* label, std::uint64_t bytes);
/// Maps the first `bytes` of a file from `create_shared_file`. The caller must call munmap.
std::byte* map_shared_file(const UniqueFd& file, std::uint64_t bytes);

}  // namespace kvferry::detail
