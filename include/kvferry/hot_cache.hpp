#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "kvferry/cache.hpp"
#include "kvferry/device.hpp"
#include "kvferry/export.hpp"
#include "kvferry/integers.hpp"

namespace kvferry {

namespace detail::sparse {
class HotRows;
}

/// docs/sparse.md explains each field, of these and the next.
struct HotCacheOptions {
  std::int64_t slots = 0;  ///< For each request and layer.
  std::int64_t k = 0;
  std::int64_t next_n = 1;
  std::vector<std::vector<int>> shared{};  ///< Lists of layers that have one selection.
  Stream stream{};
};

/// The requests of one step: a row of each array for each.
struct Batch {
  Integers lengths{};      ///< In tokens, the step's own included; 0 for padding.
  Integers block_table{};  ///< Of the host cache.
  Integers seats{};        ///< By default 0, 1, 2, ...; -1 for padding.
  Stream stream{};
};

/// Counts since the cache was made. A row counts once for each request and fetch.
struct HotStats {
  std::uint64_t hits = 0;
  std::uint64_t misses = 0;
  std::uint64_t out_of_range = 0;       ///< Indices, new rows and seats that were left out.
  std::uint64_t bookkeeping_bytes = 0;  ///< What it has allocated on the hot cache's device.
};

/// Keeps the rows that sparse attention selects, of a cache in host memory, in a small one.
///
/// On the CPU a call is complete on return. On a GPU it is enqueued on its stream, where a graph
/// can capture it; its arrays, and this object, must live until it has run. Calls that touch one
/// layer must be ordered. Copies of this object share all state.
class KVFERRY_API HotCache {
 public:
  /// `hot` has the planes and layers to keep rows of, and belongs to this object from now on. If it
  /// is on a GPU, `host` must be pinned.
  HotCache(const Cache& host, const Cache& hot, const HotCacheOptions& options);

  /// How many requests it holds. Seat `s` has rows `[s * slots, (s + 1) * slots)` of `hot`.
  [[nodiscard]] std::int64_t seats() const;

  /// Makes the rows at `indices`, `[requests * next_n, k]`, present, and writes their rows in `hot`
  /// to `out`, which has that shape and may be `indices`. An `out_stride` of 0 means k.
  void fetch(int layer, const Integers& indices, const Batch& batch, std::int32_t* out,
             std::int64_t out_stride = 0) const;

  /// Writes each request's last tokens to the host, and to their slots if they have any. `rows` has
  /// an array of `[requests * next_n, ...]` for each of the layer's planes.
  void write(int layer, const std::map<std::string, Array>& rows, const Batch& batch) const;

  /// Forgets a seat's rows from token `start` on, in all layers.
  void invalidate(std::int64_t seat, std::int64_t start = 0, Stream stream = {}) const;
  /// The same for several. Without `starts` it forgets all; seat -1 is padding.
  void invalidate(const Integers& seats, const Integers& starts = {}, Stream stream = {}) const;

  /// Waits for the stream.
  [[nodiscard]] HotStats stats(Stream stream = {}) const;

 private:
  std::shared_ptr<detail::sparse::HotRows> rows_;
};

}  // namespace kvferry
