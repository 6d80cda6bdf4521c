// Decides which lane a route takes, from the outcomes of real attempts. Pure.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "runtime/clock.hpp"
#include "transport/lane_kind.hpp"

namespace kvferry::detail {

/// Goes through the candidates for a route, best first, until one passes all of its steps. A
/// candidate is a lane together with the memory that its chunks lie in.
class LaneTrial {
 public:
  struct Step {
    enum class Kind : std::uint8_t {
      dry_run,  ///< Connect, but spend no memory on arenas yet.
      probe,    ///< Carry a chunk of known bytes.
      connect,  ///< Connect, and make and map or register the arenas.
    };
    Kind kind = Kind::connect;
    LaneKind lane = LaneKind::tcp;
    bool through_device = false;
    std::uint64_t probe_bytes = 0;
  };

  /// Which candidates a failure rules out. One in host memory always rules out the whole lane.
  enum class FailureScope : std::uint8_t { this_memory, whole_lane };

  LaneTrial(const Route& route, const std::vector<LaneKind>& preferred);

  /// The step to take, or null once the trial has ended.
  [[nodiscard]] const Step* step() const { return steps_.empty() ? nullptr : &steps_.front(); }
  void step_succeeded(Duration took);
  void step_failed(const std::string& cause, FailureScope scope = FailureScope::this_memory);

  /// Once the trial has ended: the winner, or nothing if every candidate has failed.
  [[nodiscard]] const std::optional<LaneChoice>& choice() const { return choice_; }
  /// Why each failed candidate did.
  [[nodiscard]] const std::string& failures() const { return failures_; }

 private:
  void begin_next_candidate();

  std::deque<LaneChoice> candidates_;  ///< The first is on trial.
  std::deque<Step> steps_;
  Duration fastest_host_probe_{};
  Duration fastest_device_probe_{};
  std::string failures_;
  std::optional<LaneChoice> choice_;
};

}  // namespace kvferry::detail
