// The CPU's innermost copy loop.
#pragma once

#include <cstddef>
#include <cstdint>

namespace kvferry::detail::cpu {

/// `count` runs of `bytes` each, a fixed stride apart on each side.
struct StridedRuns {
  std::byte* to;
  const std::byte* from;
  std::int64_t to_stride;
  std::int64_t from_stride;
  std::size_t bytes;
  std::size_t count;
  std::uintptr_t next;  ///< The source address of the runs that are copied next; a prefetch hint.
};

/// With `bypass_cache`, the copy may use streaming stores, which other threads see only after
/// `publish_stores`.
void copy_strided(StridedRuns runs, bool bypass_cache);
void publish_stores();

}  // namespace kvferry::detail::cpu
