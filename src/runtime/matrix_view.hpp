// Validates the matrices that a caller passes to top-k and the hot cache.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kvferry/integers.hpp"

namespace kvferry::detail {

constexpr std::int64_t kMaxStride = std::int64_t{1} << 34;

/// The address, extents and row stride (in elements) of a matrix.
struct MatrixView {
  const void* data;
  std::int64_t item_bytes;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t row_stride;

  [[nodiscard]] bool empty() const { return rows == 0 || columns == 0; }
  [[nodiscard]] std::int64_t origin() const { return reinterpret_cast<std::intptr_t>(data); }
  [[nodiscard]] std::int64_t pitch() const { return row_stride * item_bytes; }
  [[nodiscard]] std::int64_t start() const { return origin() + std::min(0L, (rows - 1) * pitch()); }
  [[nodiscard]] std::int64_t stop() const {
    return origin() + std::max(0L, (rows - 1) * pitch()) + columns * item_bytes;
  }
};

void validate(const MatrixView& matrix, const char* name);
/// Throws if `input` may overlap `out`. Disjoint column ranges of one larger matrix are accepted;
/// any other interleaving counts as overlap.
void require_apart(const MatrixView& input, const char* name, const MatrixView& out);
/// Unless `array` is absent, throws if it does not have `rows` rows or if it overlaps `out`. `unit`
/// says in the error what one row stands for.
void validate(const Integers& array, const char* name, std::int64_t rows, const char* unit,
              const MatrixView& out);

}  // namespace kvferry::detail
