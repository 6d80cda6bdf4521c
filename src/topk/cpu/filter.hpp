// The CPU's pass over a row. It compares keys, not floats, so flush-to-zero cannot affect it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "topk/problem.hpp"

namespace kvferry::detail::topk {

constexpr std::uint32_t infinity_of(ScoreType type) {
  return type == ScoreType::float16 ? 0x7C000000U : kFloatInfinity;
}

struct HostRow {
  const std::byte* data;
  ScoreType type;

  [[nodiscard]] std::uint32_t key(std::size_t index) const {
    std::uint32_t bits = 0;
    if (type == ScoreType::float32) {
      std::memcpy(&bits, data + 4 * index, 4);
    } else {
      std::uint16_t narrow = 0;
      std::memcpy(&narrow, data + 2 * index, 2);
      bits = std::uint32_t{narrow} << 16U;
    }
    return key_of(bits, infinity_of(type));
  }
};

/// A filter may write this many entries past those that it returns.
constexpr std::uint32_t kFilterSlack = 8;

/// Writes the keys of scores [start, stop) that are `least` or more, and their indices, in order.
/// Returns how many.
using Filter = std::uint32_t (*)(HostRow row, std::uint32_t start, std::uint32_t stop,
                                 std::uint32_t least, std::uint32_t* keys, std::uint32_t* indices);

std::uint32_t portable_filter(HostRow row, std::uint32_t start, std::uint32_t stop,
                              std::uint32_t least, std::uint32_t* keys, std::uint32_t* indices);

/// With AVX2, if this processor has it.
Filter best_filter();

}  // namespace kvferry::detail::topk
