// Plans: elected boxes, compiled into strided copies that the CPU or a GPU can run.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "layout/election.hpp"
#include "layout/piece.hpp"
#include "layout/span_data.hpp"

namespace kvferry::detail {

/// A box of cells to copy from a plane of one span to a plane of another. `box.plane` is ignored.
struct BoxMove {
  const SpanData* source = nullptr;
  std::size_t source_plane = 0;
  const SpanData* destination = nullptr;
  std::size_t destination_plane = 0;
  Box box;
};

/// A copy, described by strides and block tables. A plan holds addresses but keeps no memory alive.
class Plan {
 public:
  /// From cache to cache. `shares[i]` is taken from `sources[i]`.
  static Plan copy(std::span<const SpanPtr> sources, std::span<const Share> shares,
                   const SpanData& destination);
  /// From a cache into linear order.
  static Plan gather(const SpanData& source, const std::vector<Box>& boxes);
  /// From the linear order of `gather(source, boxes)` into a cache.
  static Plan scatter(const SpanData& source, const std::vector<Box>& boxes,
                      const SpanData& destination);

  /// From cache to cache, with steps that finish a layer in all boxes before starting the next.
  static Plan by_layer(std::span<const BoxMove> moves);

  /// The whole plan in execution order: one step for each piece, unless the plan is `by_layer`.
  [[nodiscard]] std::vector<PlanStep> steps() const;
  /// The ids of the layers that a `by_layer` plan completes, ascending.
  [[nodiscard]] const std::vector<int>& layers() const { return layers_; }
  /// For each piece of a `by_layer` plan, the index of the move that it is part of.
  [[nodiscard]] const std::vector<std::uint32_t>& move_of_piece() const { return move_of_piece_; }
  [[nodiscard]] std::uint64_t payload_bytes() const;

  /// The size of the payload plus the padding that aligns each box to 64 bytes.
  [[nodiscard]] std::uint64_t linear_bytes() const { return linear_bytes_; }
  [[nodiscard]] Chunk whole() const { return {.start = 0, .stop = linear_bytes_}; }
  [[nodiscard]] std::uint64_t chunk_count(std::uint64_t chunk_bytes) const {
    return (linear_bytes_ + chunk_bytes - 1) / chunk_bytes;
  }
  [[nodiscard]] Chunk chunk(std::uint64_t index, std::uint64_t chunk_bytes) const;

  /// Everything needed to run the plan, as one relocatable block of bytes.
  [[nodiscard]] std::span<const std::byte> image() const { return image_; }

  /// `linear` is the 16-byte-aligned buffer that holds `chunk`, starting with the chunk's first
  /// byte. Only a gather or a scatter needs it.
  [[nodiscard]] PlanView view(Chunk chunk = {}, const std::byte* linear = nullptr) const {
    return {.image = image_.data(),
            .pieces = pieces_,
            .linear_origin = reinterpret_cast<std::uintptr_t>(linear) - chunk.start};
  }

 private:
  friend class PlanBuilder;

  std::vector<std::byte> image_;
  std::vector<PlanStep> steps_;
  std::vector<int> layers_;
  std::vector<std::uint32_t> move_of_piece_;
  std::uint32_t pieces_ = 0;
  std::uint64_t linear_bytes_ = 0;
};

}  // namespace kvferry::detail
