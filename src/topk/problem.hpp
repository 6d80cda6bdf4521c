// The validated arguments of a top-k call, and their index arithmetic. Shared by the CPU and the
// GPU.
#pragma once

#include <cstdint>

#include "kvferry/topk.hpp"
#include "runtime/divider.hpp"
#include "runtime/integers.hpp"

namespace kvferry::detail::topk {

constexpr std::int64_t kMaxWidth = std::int64_t{1} << 30;
constexpr std::int64_t kMaxRows = std::int64_t{1} << 26;
constexpr std::int64_t kPastInt32 = std::int64_t{1} << 31;

constexpr std::uint32_t kSignBit = 0x80000000U;
constexpr std::uint32_t kFloatInfinity = 0x7F800000U;

constexpr std::int64_t bytes_of(ScoreType type) { return type == ScoreType::float32 ? 4 : 2; }

/// The range of scores that take part in one row's selection.
struct RowExtent {
  std::int64_t offset = 0;  ///< From `Problem::scores`, in elements.
  std::uint32_t count = 0;
};

struct Problem {
  const void* scores = nullptr;
  std::int64_t row_stride = 0;
  std::int32_t* out = nullptr;
  std::int64_t out_stride = 0;
  std::uint32_t first_row = 0;  ///< Non-zero when a partition runs only some of the rows.
  std::uint32_t rows = 0;
  std::uint32_t width = 0;
  std::uint32_t k = 0;
  ScoreType type = ScoreType::float32;
  bool deterministic = false;
  // These two repeat what the arrays below say. A kernel then reads fewer lines of its arguments,
  // each of which costs a cache miss.
  bool has_extents = false;   ///< Whether there are lengths or starts.
  bool maps_indices = false;  ///< Whether `result` differs from its index.
  Divider next_n;
  Divider compress_ratio;
  Divider block_tokens;
  Integers lengths;
  Integers starts;
  Integers ends;
  Integers block_table;
  Integers table_rows;
  Integers offsets;

  /// Validates the arguments of `kvferry::topk`.
  static Problem of(const Scores& scores, std::int64_t k, std::int32_t* out,
                    const TopkOptions& options);

  [[nodiscard]] KVFERRY_HOST_DEVICE RowExtent extent(std::uint32_t row) const {
    RowExtent range{.offset = row * row_stride, .count = width};
    if (!has_extents) return range;
    if (lengths.item_bytes != 0) {
      const std::uint32_t request = next_n.split(row);
      const std::int64_t later_rows = next_n.value - 1 - row;  // Within the same request.
      const std::int64_t most = std::int64_t{width} * compress_ratio.value;
      const std::int64_t tokens =
          clamp(element(lengths, request), later_rows, most + later_rows) - later_rows;
      range.count = compress_ratio.quotient(static_cast<std::uint32_t>(tokens));
    } else {
      const std::int64_t start = clamp(element(starts, row), 0, width);
      range.offset += start;
      range.count = static_cast<std::uint32_t>(clamp(element(ends, row), start, width) - start);
    }
    return range;
  }

  /// The output value for the score at `index` of `row`.
  [[nodiscard]] KVFERRY_HOST_DEVICE std::int32_t result(std::uint32_t row,
                                                        std::uint32_t index) const {
    if (!maps_indices) return static_cast<std::int32_t>(index);
    const std::uint32_t request = next_n.quotient(row);
    const std::int64_t slot =
        offsets.item_bytes != 0 ? clamp(element(offsets, request), -kPastInt32, kPastInt32) + index
                                : slot_in_table(request, index);
    return slot < 0 || slot > INT32_MAX ? -1 : static_cast<std::int32_t>(slot);
  }

  /// Negative if the table has no block for the index.
  [[nodiscard]] KVFERRY_HOST_DEVICE std::int64_t slot_in_table(std::uint32_t request,
                                                               std::uint32_t index) const {
    const std::int64_t row = table_rows.item_bytes != 0 ? element(table_rows, request) : request;
    const std::uint32_t entry = block_tokens.split(index);
    if (row < 0 || row >= block_table.rows || std::int64_t{entry} >= block_table.columns) return -1;
    const std::int64_t block = element(block_table, static_cast<std::uint32_t>(row), entry);
    return clamp(block, -1, kPastInt32) * block_tokens.value + index;
  }
};

}  // namespace kvferry::detail::topk
