// The choice of a lane is pure, so its GPU and RDMA cases run without either.
#include "transfer/agent/lane_trial.hpp"

#include "support/checks.hpp"

namespace kvferry::test {
namespace {

using namespace std::chrono_literals;
using detail::LaneKind;
using detail::LaneTrial;
using Step = LaneTrial::Step;

/// How a step goes: the cause of its failure, or else its time.
using Outcome = std::variant<std::string, detail::Duration>;

LaneTrial run_trial(Device source, Device destination,
                    const std::function<Outcome(const Step&)>& world) {
  LaneTrial trial({.source = source, .destination = destination},
                  {LaneKind::shared_memory, LaneKind::ucx, LaneKind::tcp});
  while (const Step* step = trial.step()) {
    const Outcome outcome = world(*step);
    if (const auto* cause = std::get_if<std::string>(&outcome)) {
      trial.step_failed(*cause);
    } else {
      trial.step_succeeded(std::get<detail::Duration>(outcome));
    }
  }
  return trial;
}

detail::LaneChoice between_gpus(const std::function<Outcome(const Step&)>& world) {
  return run_trial(Device::gpu(0), Device::gpu(1), world).choice().value();
}

TEST(LaneTrial, ChunksStayInDeviceMemoryOnlyBetweenGpus) {
  const auto works = [](const Step& /*step*/) { return 1ms; };
  EXPECT_TRUE(between_gpus(works).through_device);
  EXPECT_EQ(between_gpus(works).reason, "");
  EXPECT_FALSE(run_trial(Device::gpu(), Device::cpu(), works).choice()->through_device);
  EXPECT_FALSE(run_trial(Device::cpu(), Device::gpu(), works).choice()->through_device);
}

TEST(LaneTrial, GpusWithoutPeerAccessSharePinnedMemoryAndMakeNoDeviceArena) {
  const detail::LaneChoice choice = between_gpus([](const Step& step) -> Outcome {
    if (!step.through_device) return 1ms;
    EXPECT_EQ(step.kind, Step::Kind::dry_run);
    return "no peer access";
  });
  EXPECT_EQ(choice.lane, LaneKind::shared_memory);
  EXPECT_FALSE(choice.through_device);
  EXPECT_EQ(choice.reason,
            "the lane shared_memory cannot keep chunks in GPU memory: no peer access");
}

TEST(LaneTrial, RdmaCarriesDeviceMemoryOnlyIfThatIsFast) {
  for (const detail::Duration device_time : {110us, 4000us}) {
    int device_probes = 0;
    const detail::LaneChoice choice = between_gpus([&](const Step& step) -> Outcome {
      if (step.lane == LaneKind::shared_memory) return "another namespace";
      if (!step.through_device) return 100us;
      return ++device_probes <= 2 ? 50ms : device_time;  // Some wait for other work.
    });
    EXPECT_EQ(choice.lane, LaneKind::ucx);
    EXPECT_EQ(choice.through_device, device_time == 110us);
    EXPECT_EQ(choice.reason.find("GPUDirect") == std::string::npos, choice.through_device);
  }
}

TEST(LaneTrial, WithNoRoomForADeviceArenaRdmaTakesPinnedMemory) {
  const detail::LaneChoice choice = between_gpus([](const Step& step) -> Outcome {
    if (step.lane == LaneKind::shared_memory) return "another namespace";
    if (step.kind == Step::Kind::connect && step.through_device) return "out of memory";
    return 1ms;
  });
  EXPECT_EQ(choice.lane, LaneKind::ucx);
  EXPECT_FALSE(choice.through_device);
  EXPECT_TRUE(choice.reason.ends_with("in GPU memory: out of memory"));
}

TEST(LaneTrial, ALaneThatConnectsButCarriesNothingIsTriedOnce) {
  int probes = 0;
  const detail::LaneChoice choice = between_gpus([&](const Step& step) -> Outcome {
    if (step.lane == LaneKind::shared_memory) return "another namespace";
    if (step.kind != Step::Kind::probe) return 1ms;
    ++probes;
    return "another fabric";
  });
  EXPECT_EQ(choice.lane, LaneKind::tcp);
  EXPECT_EQ(probes, 1);
  EXPECT_TRUE(choice.reason.ends_with("; the lane ucx cannot be used: another fabric"));
}

TEST(LaneTrial, IfNothingWorksEachCauseIsKept) {
  const LaneTrial trial = run_trial(Device::cpu(), Device::cpu(), [](const Step& step) {
    return std::string("no ") + name_of(step.lane);
  });
  EXPECT_FALSE(trial.choice());
  EXPECT_EQ(trial.failures(),
            "the lane shared_memory cannot be used: no shared_memory; the lane ucx cannot be used: "
            "no ucx; the lane tcp cannot be used: no tcp");
}

}  // namespace
}  // namespace kvferry::test
