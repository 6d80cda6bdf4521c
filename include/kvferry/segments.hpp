// Copies between raw addresses, for engines that already have pointers.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "kvferry/cache.hpp"
#include "kvferry/copy.hpp"
#include "kvferry/export.hpp"

namespace kvferry {

namespace detail {
class BufferMap;
}

/// The memory that segments may lie in: arrays without gaps, on any devices. Immutable, cheap to
/// copy; keeps the arrays' owners alive.
class KVFERRY_API Buffers {
 public:
  explicit Buffers(const std::vector<Array>& arrays);

 private:
  friend class detail::BufferMap;
  std::shared_ptr<const detail::BufferMap> map_;
};

/// Segment i is `sizes[i]` bytes from address `sources[i]` to address `destinations[i]`. The lists
/// are in host memory, and are read only during the call that takes them.
struct Segments {
  std::span<const std::uint64_t> sources{};
  std::span<const std::uint64_t> destinations{};
  std::span<const std::uint64_t> sizes{};
};

/// Copies the segments in any order. Throws before a byte moves if a segment is not within a
/// buffer. No segment may write what another reads or writes. Thread-safe.
///
/// Returns when `copy` would. By default, `stream` is the default stream of the first buffer that
/// is on a GPU.
KVFERRY_API Stats copy_segments(const Segments& segments, const Buffers& buffers,
                                Stream stream = {}, const CopyOptions& options = {});

}  // namespace kvferry
