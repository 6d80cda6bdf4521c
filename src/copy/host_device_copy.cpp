#include "copy/host_device_copy.hpp"

#include <map>
#include <mutex>
#include <utility>

namespace kvferry::detail {
namespace {

/// The stream and the progress word that all copies in one direction of one GPU share.
struct CopyChannel {
  explicit CopyChannel(int gpu)
      : context(gpu), next{.word = new (context.pinned(sizeof(std::uint32_t))) std::uint32_t{0}} {}

  /// Call within a `DeviceScope` for `gpu`. Channels are never destroyed, because a `LayerSignal`'s
  /// word must never be freed.
  static CopyChannel& of(int gpu, CopyDirection direction) {
    static std::mutex mutex;
    static auto& all = *new std::map<std::pair<int, CopyDirection>, CopyChannel>;
    const std::scoped_lock lock(mutex);
    return all.try_emplace({gpu, direction}, gpu).first->second;
  }

  std::mutex mutex;
  ExecutionContext context;
  LayerSignal next;
};

}  // namespace

HostDeviceCopy::HostDeviceCopy(const Plan& plan, const packing::PagePacking& pages,
                               HostCopyConfig config, const StreamEvent& start_after,
                               LayerProgress* progress, Stats& stats)
    : gpu_(config.gpu) {
  const gpu::RelaxedCaptureScope relaxed;
  const gpu::DeviceScope scope(gpu_);
  CopyChannel& channel = CopyChannel::of(gpu_, config.direction);
  const std::scoped_lock lock(channel.mutex);
  config.stream = stream_ = channel.context.stream();
  const LayerSignal signal = channel.next;
  channel.next.base += progress == nullptr ? 1 : static_cast<std::uint32_t>(plan.layers().size());
  try {
    if (start_after) gpu::wait(stream_, start_after.event());
    const LayerSignal layer_signal = progress == nullptr ? LayerSignal{} : signal;
    if (pages.empty()) {
      enqueue_host_plan(plan, config, layer_signal, stats);
    } else {
      spilled_ = enqueue_packed_plan(plan, pages, config, layer_signal, stats);
    }
    if (progress == nullptr) gpu::write_word(stream_, signal.word, channel.next.base);
  } catch (const std::exception&) {
    gpu::synchronize(stream_);
    throw;
  }
  if (progress != nullptr) progress->follow_signal(signal, gpu_);
  end_.follow_signal({.word = signal.word, .base = channel.next.base - 1}, gpu_);
  last_error_check_ = Clock::now();
}

// Polls the pinned word, because driver calls would compete with the model's launches. The stream
// is queried only every 20 ms, to detect a GPU failure.
bool HostDeviceCopy::poll_complete() {
  if (end_.reached(0)) return true;
  if (Clock::now() - last_error_check_ < std::chrono::milliseconds(20)) return false;
  last_error_check_ = Clock::now();
  const gpu::RelaxedCaptureScope relaxed;
  const gpu::DeviceScope scope(gpu_);
  gpu::idle(stream_);
  return false;
}

}  // namespace kvferry::detail
