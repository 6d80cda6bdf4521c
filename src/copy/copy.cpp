// Implements `kvferry::copy`.
#include "kvferry/copy.hpp"

#include <algorithm>
#include <optional>
#include <utility>

#include "copy/cpu/run_plan.hpp"
#include "copy/host_plan.hpp"
#include "copy/launch.hpp"
#include "copy/pinned_memory.hpp"
#include "copy/upload.hpp"
#include "layout/election.hpp"
#include "runtime/clock.hpp"
#include "runtime/trace.hpp"

namespace kvferry {
namespace {

using namespace detail;

/// A plan, ready to run on one device.
class PlanRunner {
 public:
  PlanRunner(Plan plan, Device device, Stream stream)
      : plan_(std::move(plan)), device_(device), stream_(stream) {
    if (!device.is_gpu()) return;
    const gpu::DeviceScope scope(device.index);
    upload_ = Upload(plan_, ContextPool::shared(), device.index, stream);
  }

  [[nodiscard]] const Plan& plan() const { return plan_; }

  void run(Chunk chunk, std::byte* linear, bool wait) const {
    if (!device_.is_gpu()) {
      cpu::run_plan(plan_, chunk, linear);
      return;
    }
    const gpu::DeviceScope scope(device_.index);
    gpu::launch_plan(plan_, chunk, linear, upload_.image(), device_.index, stream_);
    upload_.keep_alive_for(stream_);
    if (wait) gpu::synchronize(stream_);
  }

 private:
  Plan plan_;
  Device device_;
  Stream stream_;
  Upload upload_;
};

/// Copies a share between devices through a pinned bounce buffer, which both can address.
void bounce(const PlanRunner& gather, const PlanRunner& scatter, int gpu_index, Stats& stats) {
  const gpu::DeviceScope scope(gpu_index);
  const ContextPool::PooledContext context = ContextPool::shared().acquire(gpu_index, kBounceBytes);
  std::byte* buffer = context->pinned(kBounceBytes);
  const std::uint64_t chunks = gather.plan().chunk_count(kBounceBytes);
  for (std::uint64_t i = 0; i < chunks; ++i) {
    const Chunk chunk = gather.plan().chunk(i, kBounceBytes);
    gather.run(chunk, buffer, true);
    scatter.run(chunk, buffer, true);
  }
  stats.chunks += chunks;
  stats.launches += 2 * chunks;
  stats.staging_bytes = kBounceBytes;
}

/// Copies the shares of the sources that are not on the destination's device, and empties them.
void move_between_devices(const std::vector<SpanPtr>& sources, std::vector<Share>& shares,
                          const SpanData& destination, HostCopyConfig config, Stats& stats) {
  const Device target = destination.cache->device;
  const Device stream_gpu = Device::gpu(config.gpu);
  std::vector<Share> pinned(shares.size());
  for (std::size_t i = 0; i < sources.size(); ++i) {
    const Device origin = sources[i]->cache->device;
    if (origin == target || shares[i].boxes.empty()) continue;
    const gpu::DeviceScope scope(config.gpu);
    require(!gpu::capturing(config.stream), "a graph cannot capture a copy from ", origin, " to ",
            target);
    const bool with_host = !origin.is_gpu() || (origin == stream_gpu && !target.is_gpu());
    if (with_host && PinnedMemory().covers(origin.is_gpu() ? destination : *sources[i])) {
      pinned[i] = std::exchange(shares[i], {});
      continue;
    }
    gpu::synchronize(config.stream);
    const std::vector<Box> boxes = std::exchange(shares[i].boxes, {});
    bounce(
        {Plan::gather(*sources[i], boxes), origin, origin == stream_gpu ? config.stream : Stream{}},
        {Plan::scatter(*sources[i], boxes, destination), target, config.stream}, config.gpu, stats);
    note_method(stats, "bounce", with_host ? kPageableReason : "it involves a second GPU");
  }
  const Plan plan = Plan::copy(sources, pinned, destination);
  if (plan.linear_bytes() > 0) enqueue_host_plan(plan, config, {}, stats);
}

}  // namespace

Stats copy(std::span<const Span> sources, const Span& destination, Stream stream,
           const CopyOptions& options) {
  const Trace trace("copy");
  const Time start = Clock::now();
  validate(options.policy);
  const std::vector<SpanPtr> from = Access::data(sources);
  const SpanData& to = *Access::data(destination);
  std::vector<Share> shares = elect_local(from, to);
  const Device target = to.cache->device;
  Device stream_device = target;
  for (const SpanPtr& source : from) {
    if (!stream_device.is_gpu()) stream_device = source->cache->device;
  }

  Stats stats;
  stats.bytes = to.bytes;
  if (to.bytes > 0) stats.path = "local";
  stats.reason = reason_if_empty(to);
  if (std::ranges::any_of(from,
                          [&](const SpanPtr& each) { return each->cache->device != target; })) {
    move_between_devices(
        from, shares, to,
        {.gpu = stream_device.index,
         .direction = target.is_gpu() ? CopyDirection::to_gpu : CopyDirection::to_host,
         .stream = stream,
         .policy = options.policy},
        stats);
  }
  const bool wait = stats.chunks > 0 || (!stats.method.empty() && !options.non_blocking);
  Plan plan = Plan::copy(from, shares, to);
  if (plan.linear_bytes() > 0) {
    // The host memory may be pinned, and the caller's stream may still be writing to it.
    if (!target.is_gpu() && stream.handle != nullptr) gpu::synchronize(stream);
    const Chunk whole = plan.whole();
    PlanRunner(std::move(plan), target, stream).run(whole, nullptr, false);
    ++stats.launches;
  }
  if (wait) {
    const gpu::DeviceScope scope(stream_device.index);
    gpu::synchronize(stream);
  }
  stats.move_seconds = stats.total_seconds = seconds(Clock::now() - start);
  return stats;
}

}  // namespace kvferry
