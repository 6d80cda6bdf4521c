#pragma once

#include <algorithm>
#include <cstdint>

namespace kvferry::detail::packing {

/// Spares data that does not pack, such as random bits, from being copied twice. After repeated
/// failures it skips more and more attempts, and one success ends that.
class Backoff {
 public:
  /// Call once for each copy that could be packed.
  bool should_try() {
    if (to_skip_ == 0) return true;
    --to_skip_;
    return false;
  }

  void record(bool fitted) {
    to_skip_ = fitted ? 0 : next_skip_;
    next_skip_ = fitted ? 0 : std::clamp(4 * next_skip_, kMinSkip, kMaxSkip);
  }

 private:
  static constexpr std::uint32_t kMinSkip = 4;
  static constexpr std::uint32_t kMaxSkip = 256;

  std::uint32_t to_skip_ = 0;
  std::uint32_t next_skip_ = 0;
};

}  // namespace kvferry::detail::packing
