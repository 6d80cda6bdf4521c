#pragma once

#include <concepts>
#include <cstdint>

namespace kvferry {

/// A vector or matrix of 32- or 64-bit integers, on the device that a call runs on. A vector has
/// one column.
struct Integers {
  Integers() = default;

  template <std::signed_integral Integer>
    requires(sizeof(Integer) == 4 || sizeof(Integer) == 8)
  Integers(const Integer* first, std::int64_t row_count, std::int64_t column_count = 1)
      : data(first),
        item_bytes(sizeof(Integer)),
        rows(row_count),
        columns(column_count),
        row_stride(column_count) {}

  const void* data = nullptr;
  int item_bytes = 0;  ///< 0 means that the array is absent.
  std::int64_t rows = 0;
  std::int64_t columns = 1;
  std::int64_t row_stride = 1;  ///< In elements.
};

}  // namespace kvferry
