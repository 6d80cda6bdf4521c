// Validates raw segments against the caller's buffers, and groups them by device.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "copy/segment.hpp"
#include "kvferry/segments.hpp"

namespace kvferry::detail {

/// Segments that have the same source device and the same destination device.
struct SegmentGroup {
  Device from;
  Device to;
  SegmentList segments{};
  std::uint64_t bytes = 0;
  /// An address range that encloses the host-side buffers, if a side is on the host.
  std::uint64_t host_start = ~std::uint64_t{0};
  std::uint64_t host_stop = 0;
};

/// Finds the buffer that contains an address. Makes no GPU calls.
class BufferMap {
 public:
  explicit BufferMap(const std::vector<Array>& arrays);
  static const BufferMap& of(const Buffers& buffers) { return *buffers.map_; }

  /// The device of the first array that is on a GPU, or else the CPU.
  [[nodiscard]] Device first_gpu() const { return first_gpu_; }

  /// Validates every segment, drops empty ones, merges neighbours, and groups the rest by device
  /// pair. A long batch is cut into slices that run on separate threads, and each slice yields its
  /// own groups. `spare` is an earlier result whose memory is reused.
  [[nodiscard]] std::vector<SegmentGroup> group_by_device(
      const Segments& segments, std::vector<SegmentGroup> spare = {}) const;

 private:
  struct Entry {
    std::uint64_t start = 0;
    std::uint64_t stop = 0;
    Device device;
    bool read_only = false;

    [[nodiscard]] bool holds(std::uint64_t address, std::uint64_t bytes) const {
      return address - start < stop - start && bytes <= stop - address;
    }
  };

  const Entry* find(std::uint64_t address, std::uint64_t bytes, std::size_t segment,
                    const char* side) const;
  [[nodiscard]] std::vector<SegmentGroup> group_slice(const Segments& segments, std::size_t first,
                                                      SegmentList spare) const;
  static std::size_t take_run(const Segments& segments, std::size_t first, Entry from, Entry to,
                              SegmentGroup& group);

  std::vector<Entry> entries_;  ///< Ascending and disjoint.
  Device first_gpu_;
  std::vector<std::shared_ptr<const void>> owners_;
};

}  // namespace kvferry::detail
