#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "copy/zone.hpp"
#include "kvferry/hot_cache.hpp"
#include "runtime/buffer.hpp"
#include "runtime/matrix_view.hpp"
#include "sparse/backend.hpp"
#include "sparse/pairing.hpp"

namespace kvferry::detail::sparse {

/// Overrides for tests.
struct Tuning {
  std::optional<Backend> backend{};  ///< By default, the back end of the hot cache's device.
  std::uint64_t zone_bytes = kZoneBytes;
};

/// The implementation of `HotCache`: owns the bookkeeping, validates calls, and passes them to a
/// back end.
class HotRows {
 public:
  HotRows(CachePtr host, CachePtr hot, const HotCacheOptions& options, const Tuning& tuning = {});

  [[nodiscard]] std::uint32_t seats() const { return pairing_.seats; }

  void fetch(int layer, const Integers& indices, const Batch& batch, std::int32_t* out,
             std::int64_t out_stride);
  void write(int layer, const std::map<std::string, Array>& rows, const Batch& batch);
  void invalidate(Range seats, std::int64_t start, Stream stream);
  void invalidate(const Integers& seats, const Integers& starts, Stream stream);
  HotStats stats(Stream stream);

 private:
  void require_pinned() const;
  void allocate();
  [[nodiscard]] const Pairing::Layer& find(int layer) const;
  /// Validates `batch` and fills in `step`. `rows` is the row count of the argument called `name`.
  /// Returns the number of those rows for each request.
  std::int64_t describe(DecodeStep& step, const Pairing::Layer& layer, const Batch& batch,
                        std::int64_t rows, const char* name, const MatrixView& out) const;
  [[nodiscard]] NewRows describe(const Pairing::Part& part, const Array& array) const;
  [[nodiscard]] InvalidateCall invalidation(std::int64_t requests) const;
  template <typename Call>
  void run(void (*function)(const Call&, Device, Stream), const Call& call, Stream stream);

  CachePtr host_;
  CachePtr hot_;
  Pairing pairing_;
  std::int64_t next_n_;
  std::uint32_t wanted_;
  CallBase call_base_;
  Backend backend_;
  std::uint64_t zone_bytes_;
  Buffer memory_;
  /// In the hot cache's device memory, as is `targets_`.
  const SelectionState* selections_ = nullptr;
  const CopyTarget* targets_ = nullptr;
  std::mutex mutex_;
};

}  // namespace kvferry::detail::sparse
