// The monotonic clock, and conversions from and to the public `Seconds`.
#pragma once

#include <chrono>

#include "kvferry/handle.hpp"
#include "runtime/require.hpp"

namespace kvferry::detail {

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
using Duration = Clock::duration;

constexpr Time kNever = Time::max();
/// Longer durations, including infinity, are clamped to this, so that deadlines cannot overflow.
constexpr Duration kMaxDuration = std::chrono::hours(24 * 365);

inline double seconds(Duration duration) { return Seconds(duration).count(); }

/// Throws if `time` is negative. `what` names the argument in the error.
inline Duration to_duration(Seconds time, const char* what) {
  require(time.count() >= 0, what, " is ", time.count(), " s; expected 0 or more");
  return time < kMaxDuration ? std::chrono::duration_cast<Duration>(time) : kMaxDuration;
}

}  // namespace kvferry::detail
