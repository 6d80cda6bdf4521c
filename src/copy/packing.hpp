// The lossless packing of bf16 into 12 bits a value. Shared by the CPU and the GPU.
// docs/store-format.md specifies the format, which is part of the disk format.
//
// A tile is 2,048 values. Their exponents are stored in 4 bits, relative to the tile's base. That
// frees bits 11 to 14 of each value, and the values of the tile's last quarter move into the free
// bits of the other three quarters. A value below the base is an exception, which the tile's header
// lists. A tile with too many exceptions is spilled: it stays as it is, and its last quarter goes
// to a spill slot.
#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime/divider.hpp"

namespace kvferry::detail::packing {

constexpr std::uint32_t kTileBytes = 4096;
constexpr std::uint32_t kTileValues = kTileBytes / 2;
constexpr std::uint32_t kQuarterBytes = kTileBytes / 4;
constexpr std::uint32_t kBodyBytes = 3 * kQuarterBytes;
/// A header is one cache line: a `Summary`, then the exceptions or the number of the spill slot.
constexpr std::uint32_t kHeaderWords = 16;
constexpr std::uint32_t kHeaderBytes = kHeaderWords * sizeof(std::uint32_t);
constexpr std::uint32_t kMaxExceptions = kHeaderWords - 1;

enum class Direction : std::uint8_t { pack, unpack };

/// The shape of a buffer of packed tiles: all bodies, then all headers, then the spill slots.
struct Layout {
  std::uint32_t tiles = 0;
  std::uint32_t spill_slots = 0;

  [[nodiscard]] KVFERRY_HOST_DEVICE static std::uint64_t body_at(std::uint32_t tile) {
    return std::uint64_t{tile} * kBodyBytes;
  }
  [[nodiscard]] KVFERRY_HOST_DEVICE std::uint64_t header_at(std::uint32_t tile) const {
    return body_at(tiles) + std::uint64_t{tile} * kHeaderBytes;
  }
  [[nodiscard]] KVFERRY_HOST_DEVICE std::uint64_t spill_at(std::uint32_t slot) const {
    return header_at(tiles) + std::uint64_t{slot} * kQuarterBytes;
  }
  [[nodiscard]] std::uint64_t bytes() const { return spill_at(spill_slots); }
};

/// One tile of a packed buffer. `buffer` is aligned to 16 bytes.
struct TileRef {
  std::byte* buffer = nullptr;
  Layout layout;
  std::uint32_t index = 0;

  [[nodiscard]] KVFERRY_HOST_DEVICE std::byte* body() const {
    return buffer + Layout::body_at(index);
  }
  [[nodiscard]] KVFERRY_HOST_DEVICE std::byte* header() const {
    return buffer + layout.header_at(index);
  }
  /// Null if the buffer has no such slot: the tiles do not fit, or the header is damaged.
  [[nodiscard]] KVFERRY_HOST_DEVICE std::byte* spill(std::uint32_t slot) const {
    return slot < layout.spill_slots ? buffer + layout.spill_at(slot) : nullptr;
  }
};

/// The first word of a header.
struct Summary {
  static constexpr std::uint32_t kSpilled = 0xFFFF;

  std::uint32_t word;

  KVFERRY_HOST_DEVICE static Summary of(std::uint32_t base, std::uint32_t exceptions) {
    return {base | exceptions << 16U};
  }
  /// The lowest exponent that needs no exception, at its place in a bf16.
  [[nodiscard]] KVFERRY_HOST_DEVICE std::uint32_t base() const { return word & 0xFFFFU; }
  [[nodiscard]] KVFERRY_HOST_DEVICE std::uint32_t exceptions() const { return word >> 16U; }
  [[nodiscard]] KVFERRY_HOST_DEVICE bool spilled() const { return exceptions() == kSpilled; }
};

/// An exception is one word: the value, and above it the value's position in the tile.
KVFERRY_HOST_DEVICE std::uint32_t make_exception(std::uint32_t position, std::uint32_t value) {
  return position << 16U | value;
}
KVFERRY_HOST_DEVICE std::uint32_t position_of(std::uint32_t exception) {
  return (exception >> 16U) % kTileValues;
}

// The functions below work on words of two values.

constexpr std::uint32_t kExponent = 0x7F80;
constexpr std::uint32_t kSigns = 0x80008000;
constexpr std::uint32_t kFreeBits = 0x78007800;

/// The base that covers the 16 exponents up to `top`, the highest exponent in the tile.
KVFERRY_HOST_DEVICE std::uint32_t base_for(std::uint32_t top) {
  constexpr std::uint32_t kSpan = 15U << 7U;
  return top > kSpan ? top - kSpan : 0;
}

/// Subtracts the base from both exponents. A value is an exception if any of its free bits is then
/// set.
KVFERRY_HOST_DEVICE std::uint32_t above_base(std::uint32_t word, std::uint32_t base) {
#ifdef __CUDA_ARCH__
  return __vsub2(word, base * 0x10001U);
#else
  return ((word | kSigns) - base * 0x10001U) ^ (~word & kSigns);
#endif
}

/// The words at one position of each of a tile's quarters.
struct Quad {
  std::uint32_t a, b, c, d;
};

/// Packs `d` into the other three words, which have all been through `above_base`. Exceptions come
/// out wrong, and harm no other value.
KVFERRY_HOST_DEVICE void pack(Quad& quad) {
  const auto with_free_bits = [](std::uint32_t word, std::uint32_t bits) {
    return (word & ~kFreeBits) | (bits & kFreeBits);
  };
  constexpr std::uint32_t kMovedSigns = kSigns >> 1U;
  quad.a = with_free_bits(quad.a, quad.d << 11U);
  quad.b = with_free_bits(quad.b, quad.d << 7U);
  quad.c = with_free_bits(quad.c, (quad.d << 3U & ~kMovedSigns) | (quad.d >> 1U & kMovedSigns));
}

KVFERRY_HOST_DEVICE void unpack(Quad& quad, std::uint32_t base) {
  const std::uint32_t bases = base * 0x10001U;
  quad.d = ((quad.a >> 11U & 0x000F000FU) | (quad.b >> 7U & 0x00F000F0U) |
            (quad.c >> 3U & 0x07000700U) | (quad.c << 1U & kSigns)) +
           bases;
  quad.a = (quad.a & ~kFreeBits) + bases;
  quad.b = (quad.b & ~kFreeBits) + bases;
  quad.c = (quad.c & ~kFreeBits) + bases;
}

}  // namespace kvferry::detail::packing
