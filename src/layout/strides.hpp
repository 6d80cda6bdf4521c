// Simplifies the strides of a piece: merges contiguous axes and picks the word size.
#pragma once

#include <cstdint>

#include "layout/cache_data.hpp"
#include "layout/piece.hpp"

namespace kvferry::detail {

/// Sets the piece's axes within a row, merging those that are contiguous on both sides. Null
/// strides mean the linear order. Returns the size in bytes of the innermost contiguous run.
std::int64_t merge_axes(Piece& piece, const PlaneSpec& spec, std::int64_t heads,
                        const Strides* source, const Strides* destination);

/// The bitwise OR of all of a side's strides.
std::uint64_t stride_bits(const PieceSide& side);

/// The largest power of two, up to 16, that divides every number that was ORed into `bits`.
inline std::uint32_t widest_word(std::uint64_t bits) {
  bits |= 16U;
  return static_cast<std::uint32_t>(bits & (~bits + 1));
}

}  // namespace kvferry::detail
