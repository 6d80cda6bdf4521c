#include "transfer/agent/lane_trial.hpp"

#include <algorithm>

#include "transfer/agent/probe_buffers.hpp"

namespace kvferry::detail {
namespace {

// The fastest counts, since any one may have waited for other work.
constexpr int kTimedProbes = 4;
// A lane that cannot reach GPU memory still moves it, through small copies by way of the host.
constexpr double kMaxDeviceSlowdown = 1.25;

/// Whether connecting alone does not show that the lane works.
bool needs_probes(LaneKind lane) { return lane == LaneKind::ucx || lane == LaneKind::nixl; }

}  // namespace

LaneTrial::LaneTrial(const Route& route, const std::vector<LaneKind>& preferred) {
  const bool between_gpus = route.source.is_gpu() && route.destination.is_gpu();
  for (const LaneKind lane : preferred) {
    if (between_gpus && lane != LaneKind::tcp)
      candidates_.push_back({.lane = lane, .through_device = true});
    candidates_.push_back({.lane = lane});
  }
  begin_next_candidate();
}

void LaneTrial::begin_next_candidate() {
  steps_.clear();
  if (candidates_.empty()) return;
  const LaneKind lane = candidates_.front().lane;
  const bool through_device = candidates_.front().through_device;
  const auto add = [&](Step::Kind kind, bool on_device, std::uint64_t probe_bytes = 0) {
    steps_.push_back(
        {.kind = kind, .lane = lane, .through_device = on_device, .probe_bytes = probe_bytes});
  };
  if (needs_probes(lane)) {
    add(Step::Kind::dry_run, false);
    add(Step::Kind::probe, false, kCheckedProbeBytes);
    if (through_device) add(Step::Kind::probe, true, kCheckedProbeBytes);
    for (int i = 0; through_device && i < 2 * kTimedProbes; ++i)
      add(Step::Kind::probe, i % 2 == 1, kTimedProbeBytes);
  } else if (through_device) {
    add(Step::Kind::dry_run, true);
  }
  add(Step::Kind::connect, through_device);
  fastest_host_probe_ = fastest_device_probe_ = Duration::max();
}

void LaneTrial::step_succeeded(Duration took) {
  const Step done = steps_.front();
  if (done.probe_bytes == kTimedProbeBytes) {
    Duration& fastest = done.through_device ? fastest_device_probe_ : fastest_host_probe_;
    fastest = std::min(fastest, took);
    if (steps_[1].kind != Step::Kind::probe &&
        fastest_device_probe_ > kMaxDeviceSlowdown * fastest_host_probe_) {
      step_failed("it is slower than in host memory, as it is without GPUDirect");
      return;
    }
  }
  steps_.pop_front();
  if (!steps_.empty()) return;
  choice_ = candidates_.front();
  choice_->reason = failures_;
}

void LaneTrial::step_failed(const std::string& cause, FailureScope scope) {
  const Step failed = steps_.front();
  const bool only_device = failed.through_device && scope == FailureScope::this_memory;
  failures_ +=
      concat(failures_.empty() ? "" : "; ", "the lane ", name_of(failed.lane),
             only_device ? " cannot keep chunks in GPU memory: " : " cannot be used: ", cause);
  std::erase_if(candidates_, [&](const LaneChoice& each) {
    return each.lane == failed.lane && (each.through_device || !only_device);
  });
  begin_next_candidate();
}

}  // namespace kvferry::detail
