// The inner loops of the CPU's top-k. They compare integer keys, not floats, so flush-to-zero modes
// cannot affect them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "topk/problem.hpp"

namespace kvferry::detail::topk {

/// Maps a score to an integer with the same order. The two zeros tie, and NaN maps to 0, below all
/// else. `bits` is the score, left-aligned in 32 bits; `infinity` is +inf in the same form.
constexpr std::uint32_t key_of(std::uint32_t bits, std::uint32_t infinity) {
  const std::uint32_t size = bits & ~kSignBit;
  const std::uint32_t key = bits == size ? kSignBit + size : kSignBit - size;
  return size > infinity ? 0 : key;
}

constexpr std::uint32_t infinity_of(ScoreType type) {
  return type == ScoreType::float16 ? 0x7C000000U : kFloatInfinity;
}

/// One row of scores in host memory.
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

/// Parallel arrays of keys and their indices in the row.
struct KeyedIndices {
  std::uint32_t* keys;
  std::uint32_t* indices;

  [[nodiscard]] KeyedIndices operator+(std::uint32_t count) const {
    return {.keys = keys + count, .indices = indices + count};
  }
};

/// One implementation of the inner loops. `filter` and `keep` preserve the order of the entries,
/// and return how many they kept.
struct InnerLoops {
  /// `filter` may write this many entries more than it keeps.
  static constexpr std::uint32_t kSlack = 8;

  /// Writes the keys and indices of the scores in [start, stop) whose keys are at least `min_key`.
  std::uint32_t (*filter)(HostRow row, std::uint32_t start, std::uint32_t stop,
                          std::uint32_t min_key, KeyedIndices to);
  /// Removes, in place, those of the first `count` entries whose keys are below `min_key`.
  std::uint32_t (*keep)(KeyedIndices all, std::uint32_t count, std::uint32_t min_key);
  std::uint32_t (*count_at_least)(std::span<const std::uint32_t> keys, std::uint32_t min_key);
};

InnerLoops portable_loops();
/// The AVX2 loops if this processor has AVX2, and otherwise the portable ones.
InnerLoops best_loops();

}  // namespace kvferry::detail::topk
