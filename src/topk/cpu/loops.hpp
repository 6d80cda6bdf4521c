// The CPU's inner loops. They compare keys, not floats, so flush-to-zero cannot affect them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "topk/problem.hpp"

namespace kvferry::detail::topk {

/// An integer that orders as its score does: the zeros tie, and NaN is 0, below all else. `bits`
/// has the sign on top, and `infinity` is that of its format.
constexpr std::uint32_t key_of(std::uint32_t bits, std::uint32_t infinity) {
  const std::uint32_t size = bits & ~kSignBit;
  const std::uint32_t key = bits == size ? kSignBit + size : kSignBit - size;
  return size > infinity ? 0 : key;
}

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

/// Keys and their indices, side by side.
struct KeyedIndices {
  std::uint32_t* keys;
  std::uint32_t* indices;

  [[nodiscard]] KeyedIndices operator+(std::uint32_t count) const {
    return {.keys = keys + count, .indices = indices + count};
  }
};

/// Those that write keep the order, and return how many they kept.
struct InnerLoops {
  /// `filter` may write this many entries more than it keeps.
  static constexpr std::uint32_t kSlack = 8;

  /// Writes the scores in [start, stop) whose keys are `min_key` or more.
  std::uint32_t (*filter)(HostRow row, std::uint32_t start, std::uint32_t stop,
                          std::uint32_t min_key, KeyedIndices to);
  /// Drops, in place, those of `count` whose keys are below `min_key`.
  std::uint32_t (*keep)(KeyedIndices all, std::uint32_t count, std::uint32_t min_key);
  std::uint32_t (*count_at_least)(std::span<const std::uint32_t> keys, std::uint32_t min_key);
};

InnerLoops portable_loops();
/// With AVX2, if this processor has it.
InnerLoops best_loops();

}  // namespace kvferry::detail::topk
