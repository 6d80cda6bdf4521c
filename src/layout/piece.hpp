// The executable form of a plan, and its index arithmetic. Shared by the CPU and the GPU.
#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime/divider.hpp"

namespace kvferry::detail {

/// The most axes within a row: the head axis and the dims.
constexpr int kMaxAxes = 5;
/// A piece is kept below this size, so that offsets within it fit a Divider.
constexpr std::int64_t kMaxPieceBytes = (std::int64_t{1} << 31) - 1;

// NOLINTBEGIN(*-avoid-c-arrays): std::array's members are not device functions.

/// The source or destination addressing of a piece: rows in a cache, or the linear order.
struct PieceSide {
  std::int64_t entry_stride = 0;
  std::int64_t block_stride = 0;
  std::int64_t row_stride = 0;
  std::int64_t axis_strides[kMaxAxes] = {};
  /// The image offset of the per-layer base addresses; 0 if this side is linear.
  std::uint32_t bases = 0;
  std::uint32_t table = 0;  ///< The image offset of the block ids.
  std::uint32_t first_entry = 0;
  std::uint32_t shard_run = 1;
  std::uint32_t shard_offset = 0;  ///< Where this rank's run starts in each period.
  Divider shard_period;
  Divider rows_per_entry;
  Divider rows_per_block;
};

/// A strided copy over [layer, row, axes..., run], where a run is contiguous on both sides.
struct Piece {
  std::uint64_t linear_start = 0;
  std::uint32_t bytes = 0;
  std::uint32_t word_bytes = 1;  ///< 1 to 16: divides every address and length.
  bool is_bf16 = false;          ///< Only such data is worth packing.
  Divider row_bytes;
  Divider rows;  ///< The number of rows in each layer.
  // Row i of a layer is row first_row + j / run * period + j % run, with j = first_index + i.
  std::uint32_t first_row = 0;
  std::uint32_t first_index = 0;
  std::uint32_t period = 1;
  Divider run;
  std::uint32_t axes = 0;
  Divider axis_bytes[kMaxAxes];  ///< The linear stride of each axis, outermost first.
  PieceSide source;
  PieceSide destination;

  [[nodiscard]] std::uint32_t run_bytes() const {
    return axes == 0 ? row_bytes.value : axis_bytes[axes - 1].value;
  }
};

// NOLINTEND(*-avoid-c-arrays)

/// A range of a plan's linear bytes. Each end is a multiple of 16, or the end of the plan.
struct Chunk {
  std::uint64_t start = 0;
  std::uint64_t stop = 0;

  [[nodiscard]] KVFERRY_HOST_DEVICE std::uint64_t size() const { return stop - start; }
};

/// A byte range of one piece. A list of steps runs a plan in an order other than the linear order.
struct PlanStep {
  std::uint32_t piece = 0;
  std::uint32_t start = 0;
  std::uint32_t stop = 0;
  std::uint32_t layer = 0;  ///< In a `by_layer` plan, counted from the piece's first layer.
  /// In a layer's last step, the number of layers then complete; otherwise 0.
  std::uint32_t layers_done = 0;
  std::uint32_t arrivals = 0;  ///< The kernel's count of the warps that have passed this step.
};

struct AddressPair {
  std::uint64_t source = 0;
  std::uint64_t destination = 0;
};

/// A view of a plan's image in host or device memory. The image holds the pieces, followed by the
/// layer bases and block tables that they refer to.
struct PlanView {
  const std::byte* image = nullptr;
  std::uint32_t pieces = 0;
  /// The address that linear byte 0 would have, for a plan with a linear side.
  std::uint64_t linear_origin = 0;

  template <typename T>
  [[nodiscard]] KVFERRY_HOST_DEVICE const T* at(std::uint32_t offset) const {
    return reinterpret_cast<const T*>(image + offset);
  }

  [[nodiscard]] KVFERRY_HOST_DEVICE const Piece& piece(std::uint32_t index) const {
    return at<Piece>(0)[index];
  }

  /// The index of the last piece that starts at or before `linear_byte`.
  [[nodiscard]] KVFERRY_HOST_DEVICE std::uint32_t find(std::uint64_t linear_byte) const {
    std::uint32_t low = 0;
    for (std::uint32_t high = pieces; high - low > 1;) {
      const std::uint32_t middle = (low + high) / 2;
      if (piece(middle).linear_start <= linear_byte) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }

  /// Whether all of `chunk` is cells of one piece, and so has no padding.
  [[nodiscard]] KVFERRY_HOST_DEVICE bool in_one_piece(Chunk chunk) const {
    const Piece& first = piece(find(chunk.start));
    return chunk.stop <= first.linear_start + first.bytes;
  }

  /// Calls `visit(piece, start, stop)` with the bytes of each piece that lie in `chunk`.
  template <typename Visit>
  KVFERRY_HOST_DEVICE void for_each_piece(Chunk chunk, const Visit& visit) const {
    for (std::uint32_t index = find(chunk.start); index < pieces; ++index) {
      const Piece& current = piece(index);
      if (current.linear_start >= chunk.stop) break;
      const std::uint64_t start =
          chunk.start > current.linear_start ? chunk.start - current.linear_start : 0;
      const std::uint64_t room = chunk.stop - current.linear_start;
      const std::uint64_t stop = room < current.bytes ? room : current.bytes;
      if (start < stop)
        visit(current, static_cast<std::uint32_t>(start), static_cast<std::uint32_t>(stop));
    }
  }

  /// The addresses at which a row starts. `flat_row` is layer * rows + row, within the piece.
  [[nodiscard]] KVFERRY_HOST_DEVICE AddressPair locate(const Piece& piece,
                                                       std::uint32_t flat_row) const {
    const std::uint64_t linear =
        linear_origin + piece.linear_start + std::uint64_t{flat_row} * piece.row_bytes.value;
    const std::uint32_t layer = piece.rows.split(flat_row);
    const std::uint32_t row = global_row(piece, flat_row);
    return {.source = piece.source.bases == 0 ? linear : locate(piece.source, layer, row),
            .destination =
                piece.destination.bases == 0 ? linear : locate(piece.destination, layer, row)};
  }

  static KVFERRY_HOST_DEVICE std::uint32_t global_row(const Piece& piece, std::uint32_t index) {
    index += piece.first_index;
    const std::uint32_t repeat = piece.run.split(index);
    return piece.first_row + repeat * piece.period + index;
  }

  static KVFERRY_HOST_DEVICE std::uint32_t local_row(const PieceSide& side, std::uint32_t row) {
    const std::uint32_t round = side.shard_period.split(row);
    return round * side.shard_run + row - side.shard_offset;
  }

  /// Converts `offset` within a linear row to the offset from the row's start on each side.
  static KVFERRY_HOST_DEVICE AddressPair within_row(const Piece& piece, std::uint32_t offset) {
    AddressPair delta;
    for (std::uint32_t axis = 0; axis < piece.axes; ++axis) {
      const std::uint64_t step = piece.axis_bytes[axis].split(offset);
      delta.source += step * static_cast<std::uint64_t>(piece.source.axis_strides[axis]);
      delta.destination += step * static_cast<std::uint64_t>(piece.destination.axis_strides[axis]);
    }
    return {.source = delta.source + offset, .destination = delta.destination + offset};
  }

 private:
  [[nodiscard]] KVFERRY_HOST_DEVICE std::uint64_t locate(const PieceSide& side, std::uint32_t layer,
                                                         std::uint32_t row) const {
    std::uint32_t local = local_row(side, row);
    const std::uint32_t entry = side.rows_per_entry.split(local);
    const std::uint64_t block = side.rows_per_block.split(local);
    const std::uint64_t id = at<std::uint32_t>(side.table)[entry - side.first_entry];
    // Negative strides wrap around to the right address.
    return at<std::uint64_t>(side.bases)[layer] +
           id * static_cast<std::uint64_t>(side.entry_stride) +
           block * static_cast<std::uint64_t>(side.block_stride) +
           local * static_cast<std::uint64_t>(side.row_stride);
  }
};

}  // namespace kvferry::detail
