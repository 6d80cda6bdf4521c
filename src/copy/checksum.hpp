// The checksum of a gather's or a scatter's cells. Shared by the CPU and the GPU.
//
// The checksum is the sum, modulo 2^64, of each byte times a factor derived from the byte's
// position in the linear order. Positions are logical and addition commutes, so the result does not
// depend on the layout, the word size or the division among threads. It detects accidental
// corruption, not tampering.
#pragma once

#include <cstdint>

#include "runtime/divider.hpp"

namespace kvferry::detail::checksum {

/// Bytes are summed in lines of 16, each made of four 32-bit lanes.
constexpr std::uint64_t kLineBytes = 16;

/// All factors are odd, so any change within one lane changes the sum.
KVFERRY_HOST_DEVICE std::uint64_t line_factor(std::uint64_t position) {
  std::uint64_t x = (position / kLineBytes + 1) * 0x9E3779B97F4A7C15ULL;
  x = (x ^ (x >> 32U)) * 0xD6E8FEB86659FD93ULL;
  return (x ^ (x >> 32U)) | 1U;
}

KVFERRY_HOST_DEVICE std::uint64_t lane_factor(std::uint64_t lane) {
  if (lane < 2) return lane == 0 ? 0xA0761D6478BD642FULL : 0xE7037ED1A0B428DBULL;
  return lane == 2 ? 0x8EBC6AF09C88C6E3ULL : 0x589965CC75374CC3ULL;
}

/// The term for one to four bytes that lie within one lane.
KVFERRY_HOST_DEVICE std::uint64_t of_bytes(std::uint64_t position, std::uint64_t value) {
  return line_factor(position) * lane_factor(position / 4 % 4) * (value << position % 4 * 8);
}

/// The term for one whole line.
KVFERRY_HOST_DEVICE std::uint64_t of_line(std::uint64_t position, std::uint32_t a, std::uint32_t b,
                                          std::uint32_t c, std::uint32_t d) {
  return line_factor(position) *
         (a * lane_factor(0) + b * lane_factor(1) + c * lane_factor(2) + d * lane_factor(3));
}

}  // namespace kvferry::detail::checksum
