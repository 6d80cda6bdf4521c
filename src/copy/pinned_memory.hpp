#pragma once

#include <cstdint>
#include <map>
#include <optional>

#include "copy/policy.hpp"
#include "copy/segment.hpp"
#include "layout/span_data.hpp"
#include "runtime/gpu.hpp"

namespace kvferry::detail {

/// What is pinned, for the length of one batch: it asks the driver once for each registration.
/// Use it within a device's scope.
class PinnedMemory {
 public:
  /// Whether all of the range is pinned, at the same addresses for the GPU as for the host.
  bool covers_in_place(std::uintptr_t start, std::uintptr_t stop);
  bool covers(const CacheData& cache, std::size_t plane, std::size_t layer);
  bool covers(const SpanData& span);
  /// The same, by a single registration.
  bool covers_in_one_range(std::uintptr_t start, std::uintptr_t stop) {
    return covers_in_place(start, start + 1) && last_.stop >= stop;
  }

  /// Cuts segments where a registration ends, and gives them the GPU's addresses. What is not
  /// pinned is taken out and returned.
  SegmentList resolve(SegmentList& segments, Direction direction);

 private:
  const gpu::PinnedRange* range_of(std::uintptr_t address);

  std::map<std::uintptr_t, gpu::PinnedRange> by_stop_;
  gpu::PinnedRange last_;
};

/// The GPU through which all of a span in host memory is pinned in place, if any. It starts no GPU
/// that the process does not use already.
std::optional<int> gpu_that_pinned(const SpanData& span);

}  // namespace kvferry::detail
