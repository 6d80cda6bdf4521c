#pragma once

#include <algorithm>
#include <cstdint>

#include "copy/cpu/strided.hpp"
#include "layout/piece.hpp"

namespace kvferry::detail::cpu {

/// Iterates over a piece on the host, as groups of runs that are evenly spaced on both sides.
class PieceWalker {
 public:
  /// A group of rows this large stays in the CPU's cache from one head to the next.
  static constexpr std::uint32_t kRowGroupBytes = 64U << 10U;

  /// Takes up to `row_group_bytes` of rows at a time, and visits them head by head. With
  /// `prefetch`, also computes `StridedRuns::next`.
  PieceWalker(const PlanView& plan, const Piece& piece, std::uint32_t row_group_bytes,
              bool prefetch)
      : plan_(&plan),
        piece_(&piece),
        max_rows_(std::max(1U, row_group_bytes / piece.row_bytes.value)),
        prefetch_(prefetch) {}

  /// Calls `visit(StridedRuns)` for bytes [start, stop) of the piece. Stops and returns false as
  /// soon as `visit` returns false.
  template <typename Visit>
  [[nodiscard]] bool for_each_run(std::uint32_t start, std::uint32_t stop,
                                  const Visit& visit) const {
    const Divider& row_bytes = piece_->row_bytes;
    while (start < stop) {
      std::uint32_t offset = start;
      const std::uint32_t flat_row = row_bytes.split(offset);
      const std::uint32_t length = std::min(row_bytes.value - offset, stop - start);
      const std::uint32_t rows = length < row_bytes.value
                                     ? 1
                                     : std::min({row_bytes.quotient(stop - start), max_rows_,
                                                 evenly_spaced_rows(flat_row)});
      if (!visit_rows(flat_row, rows, offset, offset + length, visit)) return false;
      start += rows * length;
    }
    return true;
  }

 private:
  /// How many rows from `flat_row` on are evenly spaced on both sides.
  [[nodiscard]] std::uint32_t evenly_spaced_rows(std::uint32_t flat_row) const {
    const Piece& piece = *piece_;
    piece.rows.split(flat_row);
    const std::uint32_t row = PlanView::global_row(piece, flat_row);
    std::uint32_t count = piece.rows.value - flat_row;
    const auto limit_to = [&](const Divider& unit, std::uint32_t position) {
      unit.split(position);
      count = std::min(count, unit.value - position);
    };
    limit_to(piece.run, piece.first_index + flat_row);
    for (const PieceSide* side : {&piece.source, &piece.destination}) {
      if (side->bases != 0) limit_to(side->rows_per_block, PlanView::local_row(*side, row));
    }
    return count;
  }

  /// Visits bytes [start, stop) of each of `rows` evenly spaced rows.
  template <typename Visit>
  [[nodiscard]] bool visit_rows(std::uint32_t flat_row, std::uint32_t rows, std::uint32_t start,
                                std::uint32_t stop, const Visit& visit) const {
    const Piece& piece = *piece_;
    const auto row_stride = [&](const PieceSide& side) {
      return side.bases == 0 ? std::int64_t{piece.row_bytes.value} : side.row_stride;
    };
    const AddressPair row = plan_->locate(piece, flat_row);
    const bool more = prefetch_ && flat_row + rows < piece.row_bytes.quotient(piece.bytes);
    const std::uint64_t next = more ? plan_->locate(piece, flat_row + rows).source : row.source;
    const std::uint32_t run = piece.run_bytes();
    for (std::uint32_t offset = start, length = run - start % run; offset < stop;
         offset += length, length = run) {
      const AddressPair delta = PlanView::within_row(piece, offset);
      const StridedRuns runs{
          .to = reinterpret_cast<std::byte*>(row.destination + delta.destination),
          .from = reinterpret_cast<const std::byte*>(row.source + delta.source),
          .to_stride = row_stride(piece.destination),
          .from_stride = row_stride(piece.source),
          .bytes = std::min(length, stop - offset),
          .count = rows,
          .next = next + delta.source};
      if (!visit(runs)) return false;
    }
    return true;
  }

  const PlanView* plan_;
  const Piece* piece_;
  std::uint32_t max_rows_;
  bool prefetch_;
};

}  // namespace kvferry::detail::cpu
