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

enum class CopyHint : std::uint8_t {
  none,
  prefetch,  ///< The source is not in the CPU's cache, and the destination should stay there.
  /// Neither is in the cache. The copy may use streaming stores, which other threads see only after
  /// `publish_stores`.
  bypass_cache,
};

void copy_strided(StridedRuns runs, CopyHint hint);
void publish_stores();

}  // namespace kvferry::detail::cpu
