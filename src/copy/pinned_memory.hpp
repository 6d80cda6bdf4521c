#pragma once

#include <cstdint>
#include <map>
#include <optional>

#include "copy/policy.hpp"
#include "copy/segment.hpp"
#include "layout/span_data.hpp"
#include "runtime/gpu.hpp"

namespace kvferry::detail {

/// Answers whether host memory is pinned, querying the driver once for each registration. The
/// answers are cached, so use one object for one batch only, within a `DeviceScope`.
class PinnedMemory {
 public:
  /// Whether all of the range is pinned, at the same addresses for the GPU as for the host.
  bool covers_in_place(std::uintptr_t start, std::uintptr_t stop);
  bool covers(const CacheData& cache, std::size_t plane, std::size_t layer);
  bool covers(const SpanData& span);
  /// Like `covers_in_place`, but the range must lie within a single registration.
  bool covers_in_one_range(std::uintptr_t start, std::uintptr_t stop) {
    return covers_in_place(start, start + 1) && last_.stop >= stop;
  }

  /// Cuts segments at the ends of registrations, and translates their host addresses to the GPU's.
  /// Segments that are not pinned are removed from the list and returned.
  SegmentList resolve(SegmentList& segments, CopyDirection direction);

 private:
  const gpu::PinnedRange* range_of(std::uintptr_t address);

  std::map<std::uintptr_t, gpu::PinnedRange> by_stop_;
  gpu::PinnedRange last_;
};

/// The GPU through which a whole host span is pinned in place, if there is one. Never initialises a
/// GPU that the process does not already use.
std::optional<int> gpu_that_pinned(const SpanData& span);

}  // namespace kvferry::detail
