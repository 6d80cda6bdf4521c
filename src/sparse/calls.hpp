// The arguments of a hot cache's calls, and their index arithmetic. Shared by the CPU and the GPU.
#pragma once

#include <cstddef>
#include <cstdint>

#include "layout/piece.hpp"
#include "runtime/integers.hpp"

namespace kvferry::detail::sparse {

// The limits that docs/sparse.md states. They let one thread block resolve a request in its
// registers and shared memory.
constexpr std::uint32_t kMaxSlots = 16384;
constexpr std::uint32_t kMaxWanted = 12288;
constexpr std::uint32_t kMaxBatch = 4096;
constexpr std::uint32_t kMaxLayerPlanes = 8;
/// Misses are read zone by zone of host memory. There is a `MissRange` for each zone and request.
constexpr std::uint32_t kMaxZones = 32;
constexpr std::uint32_t kMaxMissRanges = kMaxBatch;
/// The GPU sorts misses further, by this many equal parts of the host cache.
constexpr std::uint32_t kSortBins = 1024;

constexpr std::uint32_t kNone = ~0U;

/// For a hash table of a request's wanted rows.
KVFERRY_HOST_DEVICE std::uint32_t hash_of_row(std::uint32_t row, std::uint32_t bits) {
  return row * 0x9E3779B1U >> (32 - bits);
}

/// The slots of one seat, for one selection. Both lists are padded to a multiple of four with slots
/// that are never assigned.
struct SeatLists {
  std::uint32_t* rows;   ///< For each slot, the request's row that it holds, or kNone.
  std::uint16_t* order;  ///< The slots, least recently used first.
};

/// A row of the host cache, and the row of the hot cache that it is copied to.
struct alignas(8) Miss {
  std::uint32_t host_row;
  std::uint32_t hot_row;
};

/// The part of a request's miss list that falls into one zone.
struct alignas(4) MissRange {
  std::uint16_t first;
  std::uint16_t count;
};

/// The rows of a request that a fetch may select.
struct RowRange {
  std::uint32_t first;
  std::uint32_t count;

  /// False for kNone.
  [[nodiscard]] KVFERRY_HOST_DEVICE bool contains(std::uint32_t row) const {
    return row - first < count;
  }
};

struct Counters {
  using Count = unsigned long long;  // The type that CUDA's atomics take.
  Count hits;
  Count misses;
  Count out_of_range;
};

/// One plane of one layer, in both caches. `piece` describes one row, with the host as the source.
struct CopyTarget {
  Piece piece;
  AddressPair bases;

  [[nodiscard]] KVFERRY_HOST_DEVICE AddressPair locate(Miss rows) const {
    return {.source = bases.source + offset(piece.source, rows.host_row),
            .destination = bases.destination + offset(piece.destination, rows.hot_row)};
  }

 private:
  static KVFERRY_HOST_DEVICE std::uint64_t offset(const PieceSide& side, std::uint32_t row) {
    const std::uint64_t block = side.rows_per_block.split(row);
    return block * static_cast<std::uint64_t>(side.block_stride) +
           row * static_cast<std::uint64_t>(side.row_stride);
  }
};

/// The state of a set of layers that share one top-k selection, and so keep rows in the same slots.
struct SelectionState {
  SeatLists seats{};                 ///< The first seat; the others follow in both lists.
  Miss* misses = nullptr;            ///< From the last fetch: [request, wanted]
  MissRange* miss_ranges = nullptr;  ///< From the last fetch: [zone, request]
  const CopyTarget* targets = nullptr;
  std::uint32_t target_count = 0;
  std::uint32_t entries = 0;  ///< Valid block ids are below this.
  Divider rows_per_entry;
  Divider tokens_per_row;
  // This rank holds `run` rows of each `period`, from `offset` on.
  Divider period;
  std::uint32_t run = 1;
  std::uint32_t offset = 0;
  std::uint32_t window = INT32_MAX;  ///< In tokens: the narrowest of the planes' windows.

  /// How many rows this rank's host cache holds of a request with `tokens` tokens.
  [[nodiscard]] KVFERRY_HOST_DEVICE std::uint32_t rows_of(std::int64_t tokens) const {
    std::uint32_t row =
        tokens_per_row.quotient(static_cast<std::uint32_t>(clamp(tokens, 0, INT32_MAX)));
    const std::uint32_t round = period.split(row);
    return round * run + static_cast<std::uint32_t>(clamp(std::int64_t{row} - offset, 0, run));
  }

  /// Maps a request's `row` through its block table to a row of the host cache, or to kNone.
  [[nodiscard]] KVFERRY_HOST_DEVICE std::uint32_t host_row(const Integers& table,
                                                           std::uint32_t request,
                                                           std::uint32_t row) const {
    const std::uint32_t entry = rows_per_entry.split(row);
    if (std::int64_t{entry} >= table.columns) return kNone;
    const auto id = static_cast<std::uint64_t>(element(table, request, entry));
    return id < entries ? static_cast<std::uint32_t>(id) * rows_per_entry.value + row : kNone;
  }
};

/// The arguments that all calls share.
struct CallBase {
  Counters* counters = nullptr;
  std::uint32_t slots = 0;
  std::uint32_t seat_count = 0;
  std::uint32_t requests = 0;
  Integers seats;  ///< If absent, seats count up from `first_seat`.
  std::uint32_t first_seat = 0;

  [[nodiscard]] KVFERRY_HOST_DEVICE std::int64_t seat(std::uint32_t request) const {
    return seats.item_bytes == 0 ? first_seat + request : element(seats, request);
  }
  [[nodiscard]] KVFERRY_HOST_DEVICE bool exists(std::int64_t number) const {
    return number >= 0 && number < std::int64_t{seat_count};
  }
  /// The length of a seat's lists.
  [[nodiscard]] KVFERRY_HOST_DEVICE std::uint32_t pitch() const { return (slots + 3) & ~3U; }
  [[nodiscard]] KVFERRY_HOST_DEVICE SeatLists lists(const SelectionState& selection,
                                                    std::int64_t number) const {
    const std::uint64_t first = std::uint64_t{static_cast<std::uint32_t>(number)} * pitch();
    return {.rows = selection.seats.rows + first, .order = selection.seats.order + first};
  }
};

/// The arguments that a fetch and a write share.
struct DecodeStep : CallBase {
  SelectionState selection;
  Integers lengths;
  Integers block_table;
  Divider next_n;

  [[nodiscard]] KVFERRY_HOST_DEVICE bool is_padding(std::uint32_t request) const {
    return seat(request) == -1 || element(lengths, request) <= 0;
  }

  /// Whether `request` is active and names seat `number`. Only the first such request is served;
  /// otherwise the requests would evict each other's rows.
  [[nodiscard]] KVFERRY_HOST_DEVICE bool occupies(std::uint32_t request,
                                                  std::int64_t number) const {
    return seat(request) == number && element(lengths, request) > 0;
  }
};

struct FetchCall : DecodeStep {
  Integers indices;
  Divider k;
  std::int32_t* out = nullptr;
  std::int64_t out_stride = 0;
  bool dense = false;  ///< A request's indices are one run of int32, and so are its results.
  std::uint32_t zones = 1;
  Divider zone_rows;
  Divider bin_rows;  ///< The host rows in each of `kSortBins`.

  [[nodiscard]] KVFERRY_HOST_DEVICE std::uint32_t wanted() const { return next_n.value * k.value; }

  [[nodiscard]] KVFERRY_HOST_DEVICE std::int64_t first_row(std::uint32_t request) const {
    return std::int64_t{request} * next_n.value;
  }

  /// For a request of `length` tokens. The window is that of the step's first token.
  [[nodiscard]] KVFERRY_HOST_DEVICE RowRange selectable(std::int64_t length) const {
    const std::int64_t tokens = clamp(length, 0, INT32_MAX);
    const std::uint32_t first = selection.rows_of(tokens - (next_n.value - 1) - selection.window);
    return {.first = first, .count = selection.rows_of(tokens) - first};
  }

  /// `place` counts through a request's `wanted()` indices.
  [[nodiscard]] KVFERRY_HOST_DEVICE std::int64_t index(std::uint32_t request,
                                                       std::uint32_t place) const {
    const std::uint32_t row = request * next_n.value + k.split(place);
    return element(indices, row, place);
  }
  [[nodiscard]] KVFERRY_HOST_DEVICE std::int32_t& result(std::uint32_t request,
                                                         std::uint32_t place) const {
    const std::uint32_t row = request * next_n.value + k.split(place);
    return out[row * out_stride + place];
  }
};

/// The new rows of one plane. Each row is contiguous.
struct NewRows {
  const CopyTarget* target = nullptr;
  const std::byte* data = nullptr;
  std::int64_t stride = 0;
  std::uint32_t word_bytes = 1;
};

struct WriteCall : DecodeStep {
  NewRows planes[kMaxLayerPlanes];  // NOLINT(*-avoid-c-arrays): std::array is not for the device.
  std::uint32_t plane_count = 0;

  /// The row that a request's new token completes on this rank, or kNone.
  [[nodiscard]] KVFERRY_HOST_DEVICE std::uint32_t row(std::uint32_t request,
                                                      std::uint32_t token) const {
    const std::int64_t position =
        clamp(element(lengths, request), 0, INT32_MAX) - next_n.value + token;
    const std::uint32_t before = selection.rows_of(position);
    return selection.rows_of(position + 1) > before ? before : kNone;
  }
};

struct InvalidateCall : CallBase {
  const SelectionState* selections = nullptr;
  std::uint32_t selection_count = 0;
  Integers starts;
  std::int64_t start = 0;  ///< Used if `starts` is absent.

  [[nodiscard]] KVFERRY_HOST_DEVICE std::uint32_t rows_kept(const SelectionState& selection,
                                                            std::uint32_t request) const {
    return selection.rows_of(starts.item_bytes == 0 ? start : element(starts, request));
  }

  /// Empties `slot` unless its row is below `kept`. With `kept` = 0 it reads nothing, and so also
  /// initialises a new seat.
  static KVFERRY_HOST_DEVICE void apply(SeatLists seat, std::uint32_t slot, std::uint32_t kept) {
    if (kept == 0) seat.order[slot] = static_cast<std::uint16_t>(slot);
    if (kept == 0 || seat.rows[slot] >= kept) seat.rows[slot] = kNone;
  }
};

}  // namespace kvferry::detail::sparse
