#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "layout/election.hpp"
#include "layout/piece.hpp"
#include "layout/span_data.hpp"

namespace kvferry::detail {

/// A box of cells, from a plane of one span to a plane of another. The box's own plane is ignored.
struct BoxMove {
  const SpanData* source = nullptr;
  std::size_t source_plane = 0;
  const SpanData* destination = nullptr;
  std::size_t destination_plane = 0;
  Box box;
};

/// A move, as strides and block tables. It holds addresses, but keeps no memory alive.
class Plan {
 public:
  /// From cache to cache. `shares[i]` is taken from `sources[i]`.
  static Plan copy(std::span<const SpanPtr> sources, std::span<const Share> shares,
                   const SpanData& destination);
  /// From a cache into packed order.
  static Plan gather(const SpanData& source, const std::vector<Box>& boxes);
  /// From the packed order of `gather(source, boxes)` into a cache.
  static Plan scatter(const SpanData& source, const std::vector<Box>& boxes,
                      const SpanData& destination);

  /// With steps that finish one layer, in all boxes, before they start the next.
  static Plan by_layer(std::span<const BoxMove> moves);

  /// All of it, in the order to run it in: unless it is by layer, a step for each piece.
  [[nodiscard]] std::vector<Step> steps() const;
  /// The ids of the layers that a plan by layer completes, ascending.
  [[nodiscard]] const std::vector<int>& layers() const { return layers_; }
  [[nodiscard]] std::uint64_t payload_bytes() const;

  /// The payload, and the padding that starts each box at a multiple of 64.
  [[nodiscard]] std::uint64_t packed_bytes() const { return packed_bytes_; }
  [[nodiscard]] Chunk whole() const { return {.start = 0, .stop = packed_bytes_}; }
  [[nodiscard]] std::uint64_t chunk_count(std::uint64_t chunk_bytes) const {
    return (packed_bytes_ + chunk_bytes - 1) / chunk_bytes;
  }
  [[nodiscard]] Chunk chunk(std::uint64_t index, std::uint64_t chunk_bytes) const;

  /// All that running it needs, in one run of bytes without pointers into itself.
  [[nodiscard]] std::span<const std::byte> image() const { return image_; }

  /// `packed` holds `chunk` from its first byte, is aligned to 16, and is only needed by a gather
  /// or a scatter.
  [[nodiscard]] PlanView view(Chunk chunk = {}, const std::byte* packed = nullptr) const {
    return {.image = image_.data(),
            .pieces = pieces_,
            .packed_origin = reinterpret_cast<std::uintptr_t>(packed) - chunk.start};
  }

 private:
  friend class PlanBuilder;

  std::vector<std::byte> image_;
  std::vector<Step> steps_;
  std::vector<int> layers_;
  std::uint32_t pieces_ = 0;
  std::uint64_t packed_bytes_ = 0;
};

}  // namespace kvferry::detail
