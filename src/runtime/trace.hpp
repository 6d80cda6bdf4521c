#pragma once

#include <cstdint>
#include <optional>
#include <utility>

#include "runtime/gpu.hpp"

namespace kvferry::detail {

/// A named range on a profiler's timeline (NVTX, domain "kvferry") that lasts as long as the
/// object.
class Trace {
 public:
  Trace() = default;
  explicit Trace(const char* name) : range_(gpu::begin_range(name)) {}
  ~Trace() {
    if (range_) gpu::end_range(*range_);
  }
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;
  Trace(Trace&& other) noexcept : range_(std::exchange(other.range_, {})) {}
  Trace& operator=(Trace&& other) noexcept {
    std::swap(range_, other.range_);
    return *this;
  }

 private:
  std::optional<std::uint64_t> range_;
};

}  // namespace kvferry::detail
