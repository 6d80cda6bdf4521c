#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "runtime/divider.hpp"

namespace kvferry::detail::sparse {

/// The linear probe sequence for the open-addressing hash table of a request's wanted rows.
struct ProbeSequence {
  std::uint32_t bits;

  static constexpr std::uint32_t kMaxBits = 14;

  /// Sizes the table to `spread` entries for each row, up to the largest table size.
  static ProbeSequence for_rows(std::uint32_t rows, std::uint32_t spread) {
    return {
        std::clamp(static_cast<std::uint32_t>(std::bit_width(rows * spread - 1)), 3U, kMaxBits)};
  }

  [[nodiscard]] KVFERRY_HOST_DEVICE std::uint32_t size() const { return 1U << bits; }
  [[nodiscard]] KVFERRY_HOST_DEVICE std::uint32_t first(std::uint32_t row) const {
    return row * 0x9E3779B1U >> (32 - bits);
  }
  [[nodiscard]] KVFERRY_HOST_DEVICE std::uint32_t next(std::uint32_t entry) const {
    return (entry + 1) & (size() - 1);
  }
};

}  // namespace kvferry::detail::sparse
