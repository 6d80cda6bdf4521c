// Reads a caller's `Integers`. Shared by the CPU and the GPU.
#pragma once

#include <cstdint>

#include "kvferry/integers.hpp"
#include "runtime/divider.hpp"

namespace kvferry::detail {

KVFERRY_HOST_DEVICE std::int64_t clamp(std::int64_t value, std::int64_t least, std::int64_t most) {
  if (value < least) return least;
  return value < most ? value : most;
}

KVFERRY_HOST_DEVICE std::int64_t element(const Integers& array, std::uint32_t row,
                                         std::uint32_t column = 0) {
  const std::int64_t at = row * array.row_stride + column;
  return array.item_bytes == 4 ? static_cast<const std::int32_t*>(array.data)[at]
                               : static_cast<const std::int64_t*>(array.data)[at];
}

}  // namespace kvferry::detail
