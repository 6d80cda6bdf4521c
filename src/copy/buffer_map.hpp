#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "copy/segment.hpp"
#include "kvferry/segments.hpp"

namespace kvferry::detail {

/// The segments that go from one device to another, or stay on one.
struct SegmentGroup {
  Device from;
  Device to;
  SegmentList segments{};
  std::uint64_t bytes = 0;
  /// Around the buffers of the host side, if there is one.
  std::uint64_t host_start = ~std::uint64_t{0};
  std::uint64_t host_stop = 0;
};

/// Tells which buffer an address lies in. Pure.
class BufferMap {
 public:
  explicit BufferMap(const std::vector<Array>& arrays);
  static const BufferMap& of(const Buffers& buffers) { return *buffers.map_; }

  /// The device of the first array that is on a GPU, or else the CPU.
  [[nodiscard]] Device first_gpu() const { return first_gpu_; }

  /// Checks every segment, drops empty ones, merges neighbours, and sorts them by their devices.
  /// A long batch is cut into slices for several threads, each of which has traffic of its own.
  /// Lists take their memory from those of `spare`, an earlier result.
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

  std::vector<Entry> entries_;  ///< Ascending, and apart.
  Device first_gpu_;
  std::vector<std::shared_ptr<const void>> owners_;
};

}  // namespace kvferry::detail
