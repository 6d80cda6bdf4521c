// Sets of rows. Row numbers are global (token / tokens_per_row) unless they are called local.
#pragma once

#include <algorithm>
#include <cstdint>
#include <tuple>

#include "kvferry/spec.hpp"
#include "runtime/serialize.hpp"

namespace kvferry::detail {

/// The rows that one context-parallel rank holds of one plane.
struct RowShard {
  std::int64_t rank = 0;
  std::int64_t size = 1;
  std::int64_t run = 1;

  static RowShard of(const TokenShard& shard, const PlaneSpec& plane) {
    if (shard.size == 1 || plane.state) return {};
    return {.rank = shard.rank, .size = shard.size, .run = shard.run / plane.tokens_per_row};
  }

  [[nodiscard]] bool sharded() const { return size > 1; }
  [[nodiscard]] std::int64_t period() const { return size * run; }
  [[nodiscard]] bool holds(std::int64_t row) const { return row / run % size == rank; }
  /// The end of the run that contains `row`.
  [[nodiscard]] std::int64_t run_end(std::int64_t row) const { return (row / run + 1) * run; }

  /// How many rows this rank holds before `row`. For a row that the rank holds, this is the local
  /// row number.
  [[nodiscard]] std::int64_t before(std::int64_t row) const {
    return row / period() * run + std::clamp<std::int64_t>(row % period() - rank * run, 0, run);
  }
  [[nodiscard]] Range local(Range rows) const {
    return {.start = before(rows.start), .stop = before(rows.stop)};
  }
  [[nodiscard]] std::int64_t global(std::int64_t local_row) const {
    return local_row / run * period() + rank * run + local_row % run;
  }
};

/// The rows that a transfer of `tokens` covers, over all context-parallel ranks. State is row 0.
inline Range moved_rows(const PlaneSpec& plane, Range tokens) {
  if (plane.state) return {.start = 0, .stop = 1};
  if (plane.window > 0) tokens.start = std::max<std::int64_t>(0, tokens.stop - plane.window);
  return {.start = tokens.start / plane.tokens_per_row, .stop = tokens.stop / plane.tokens_per_row};
}

/// `count` rows, in runs of `run` that start `period` apart. The last run may be short.
struct RowSet {
  std::int64_t first = 0;
  std::int64_t count = 0;
  std::int64_t run = 1;
  std::int64_t period = 1;

  [[nodiscard]] std::int64_t at(std::int64_t i) const { return first + i / run * period + i % run; }
  [[nodiscard]] bool contiguous() const { return count <= run || run == period; }
};

auto fields(MaybeConst<RowSet> auto& x) { return std::tie(x.first, x.count, x.run, x.period); }

inline bool contains(Range outer, Range inner) {
  return outer.start <= inner.start && inner.stop <= outer.stop;
}

}  // namespace kvferry::detail
