// Says which pieces of a plan between a cache and pages of host memory pack or unpack those pages.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "copy/packed_piece.hpp"
#include "layout/plan.hpp"

namespace kvferry::detail::packing {

/// The companion of a `by_layer` plan. By default, no piece is packed.
class PagePacking {
 public:
  /// Marks a piece as packed. To pack, the piece must have whole pages and heads, and gets a count
  /// of spilled tiles for each page, numbered from `first_counter`.
  ///
  /// `pool` is the address of the page whose entry in the block table is 0.
  void add(const Plan& plan, std::uint32_t piece, Direction direction, Layout layout,
           std::int64_t cell_bytes, const std::byte* pool, std::uint32_t first_counter);

  [[nodiscard]] bool empty() const { return pieces_.empty(); }
  /// Unless `empty`, one for each of the plan's pieces.
  [[nodiscard]] std::span<const PackedPiece> pieces() const { return pieces_; }
  [[nodiscard]] Direction direction() const { return direction_; }
  [[nodiscard]] std::uint32_t counters() const { return counters_; }
  /// The payload of the packed pieces.
  [[nodiscard]] std::uint64_t bytes() const { return bytes_; }

 private:
  std::vector<PackedPiece> pieces_;
  Direction direction_ = Direction::pack;
  std::uint32_t counters_ = 0;
  std::uint64_t bytes_ = 0;
};

}  // namespace kvferry::detail::packing
