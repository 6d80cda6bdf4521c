#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <utility>

#include "kvferry/stats.hpp"
#include "runtime/clock.hpp"
#include "transport/lane_kind.hpp"

namespace kvferry::detail {

/// Accumulates the Stats of one send or receive.
class StatsBuilder {
 public:
  explicit StatsBuilder(Time start = {}) : start_(start) {}

  /// Ends the waiting time. Only the earliest call counts.
  void begin_moving(Time now) { moving_since_ = std::min(moving_since_, now); }
  void add_bytes(LaneKind lane, std::uint64_t bytes) {
    if (bytes == 0) return;
    const auto merge = [&](std::string& name, const char* more) {
      name = stats_.bytes == 0 || name == more ? more : "mixed";
    };
    merge(stats_.path, lane == LaneKind::direct ? "direct" : "staged");
    merge(stats_.lane, name_of(lane));
    stats_.bytes += bytes;
  }
  void set_reason(const std::string& reason) { stats_.reason = reason; }
  void count_chunk() { ++stats_.chunks; }
  void count_packed(std::uint64_t bytes) { stats_.packed_bytes += bytes; }
  void count_launch() { ++stats_.launches; }

  void hold_staging(std::uint64_t bytes) {
    held_bytes_ += bytes;
    stats_.staging_bytes = std::max(stats_.staging_bytes, held_bytes_);
  }
  void release_staging(std::uint64_t bytes) { held_bytes_ -= bytes; }

  /// Call once, when the transfer ends.
  Stats build(Time now) {
    begin_moving(now);
    // Chunks have padding too.
    stats_.packed_bytes = std::min(stats_.packed_bytes, stats_.bytes);
    stats_.wait_seconds = seconds(moving_since_ - start_);
    stats_.move_seconds = seconds(now - moving_since_);
    stats_.total_seconds = seconds(now - start_);
    return std::move(stats_);
  }

 private:
  Stats stats_;
  Time start_;
  Time moving_since_ = kNever;
  std::uint64_t held_bytes_ = 0;
};

}  // namespace kvferry::detail
