// What a piece makes of the strides of its two sides.
#pragma once

#include <cstdint>

#include "layout/cache_data.hpp"
#include "layout/piece.hpp"

namespace kvferry::detail {

/// Sets the piece's axes to those within a row, less any that are contiguous on both sides. A null
/// side is packed. Returns the bytes of the run that is left innermost.
std::int64_t merge_axes(Piece& piece, const PlaneSpec& spec, std::int64_t heads,
                        const Strides* source, const Strides* destination);

/// The bits that any of a side's strides has set.
std::uint64_t stride_bits(const PieceSide& side);

/// The largest of 1 to 16 bytes that divides all the numbers whose bits these are.
inline std::uint32_t widest_word(std::uint64_t bits) {
  bits |= 16U;
  return static_cast<std::uint32_t>(bits & (~bits + 1));
}

}  // namespace kvferry::detail
