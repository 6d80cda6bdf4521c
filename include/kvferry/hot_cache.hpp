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

/// docs/sparse.md explains each field of this struct and of `Batch`.
struct HotCacheOptions {
  std::int64_t slots = 0;  ///< The rows kept for each request in each layer.
  std::int64_t k = 0;
  std::int64_t next_n = 1;
  std::vector<std::vector<int>> shared{};  ///< Lists of layers that share one top-k selection.
  Stream stream{};
};

/// The requests of one decode step. Each array has one row for each request.
struct Batch {
  Integers lengths{};      ///< In tokens, including this step's; 0 for padding.
  Integers block_table{};  ///< Indexes the host cache.
  Integers seats{};        ///< By default 0, 1, 2, ...; -1 for padding.
  Stream stream{};
};

/// Totals since the hot cache was made. A row counts once for each request and fetch.
struct HotStats {
  std::uint64_t hits = 0;
  std::uint64_t misses = 0;
  std::uint64_t out_of_range = 0;       ///< Indices, new rows and seats that were skipped.
  std::uint64_t bookkeeping_bytes = 0;  ///< Memory allocated on the hot cache's device.
};

/// A small cache of the rows that sparse attention selects from a large cache in host memory.
///
/// On the CPU, a call is complete on return. On a GPU, a call is enqueued on its stream, where a
/// graph can capture it; the call's arrays and this object must live until the call has run. Calls
/// that touch the same layer must be ordered. Copies of this object share all state.
class KVFERRY_API HotCache {
 public:
  /// `hot` names the planes and layers whose rows are cached; from now on only this object may
  /// write to it. If `hot` is on a GPU, `host` must be pinned.
  HotCache(const Cache& host, const Cache& hot, const HotCacheOptions& options);

  /// The number of requests that fit. Seat `s` has rows `[s * slots, (s + 1) * slots)` of `hot`.
  [[nodiscard]] std::int64_t seats() const;

  /// Ensures that the rows at `indices`, `[requests * next_n, k]`, are in `hot`, and writes their
  /// row numbers in `hot` to `out`. `out` has the same shape and may alias `indices`. An
  /// `out_stride` of 0 means k.
  void fetch(int layer, const Integers& indices, const Batch& batch, std::int32_t* out,
             std::int64_t out_stride = 0) const;

  /// Writes each request's last tokens to the host cache, and to their slots if they are cached.
  /// `rows` has an array of `[requests * next_n, ...]` for each of the layer's planes.
  void write(int layer, const std::map<std::string, Array>& rows, const Batch& batch) const;

  /// Drops a seat's cached rows from token `start` on, in all layers.
  void invalidate(std::int64_t seat, std::int64_t start = 0, Stream stream = {}) const;
  /// The same for several seats. Without `starts`, all their rows are dropped. Seat -1 is padding.
  void invalidate(const Integers& seats, const Integers& starts = {}, Stream stream = {}) const;

  /// Waits for `stream`, and then reads the counters.
  [[nodiscard]] HotStats stats(Stream stream = {}) const;

 private:
  std::shared_ptr<detail::sparse::HotRows> rows_;
};

}  // namespace kvferry
