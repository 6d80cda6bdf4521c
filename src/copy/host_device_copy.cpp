#include "copy/host_device_copy.hpp"

#include <map>
#include <mutex>
#include <utility>

namespace kvferry::detail {
namespace {

struct Link {
  explicit Link(int gpu)
      : context(gpu), next{.word = new (context.pinned(sizeof(std::uint32_t))) std::uint32_t{0}} {}

  /// Call within that GPU's scope. Never destroyed, as its word must not be.
  static Link& of(int gpu, Direction direction) {
    static std::mutex mutex;
    static auto& all = *new std::map<std::pair<int, Direction>, Link>;
    const std::scoped_lock lock(mutex);
    return all.try_emplace({gpu, direction}, gpu).first->second;
  }

  std::mutex mutex;
  Context context;
  Signal next;
};

}  // namespace

HostDeviceCopy::HostDeviceCopy(const Plan& plan, HostRoute route, const StreamEvent& gate,
                               Progress* progress, Stats& stats)
    : gpu_(route.gpu) {
  const gpu::RelaxedCaptureScope relaxed;
  const gpu::DeviceScope scope(gpu_);
  Link& link = Link::of(gpu_, route.direction);
  const std::scoped_lock lock(link.mutex);
  route.stream = stream_ = link.context.stream();
  const Signal signal = link.next;
  link.next.base += progress == nullptr ? 1 : static_cast<std::uint32_t>(plan.layers().size());
  try {
    if (gate) gpu::wait(stream_, gate.event());
    enqueue_host_plan(plan, route, progress == nullptr ? Signal{} : signal, stats);
    if (progress == nullptr) gpu::write_word(stream_, signal.word, link.next.base);
  } catch (const std::exception&) {
    gpu::synchronize(stream_);
    throw;
  }
  if (progress != nullptr) progress->follow(signal, gpu_);
  end_.follow({.word = signal.word, .base = link.next.base - 1}, gpu_);
  checked_ = Clock::now();
}

// It watches the word, since calls to the driver would compete with the model's launches.
bool HostDeviceCopy::has_landed() {
  if (end_.reached(0)) return true;
  if (Clock::now() - checked_ < std::chrono::milliseconds(20)) return false;
  checked_ = Clock::now();
  const gpu::RelaxedCaptureScope relaxed;
  const gpu::DeviceScope scope(gpu_);
  gpu::idle(stream_);
  return false;
}

}  // namespace kvferry::detail
