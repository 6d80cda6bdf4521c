#include "kvferry/copy.hpp"

#include <algorithm>
#include <optional>
#include <utility>

#include "copy/cpu/run_plan.hpp"
#include "copy/launch.hpp"
#include "copy/upload.hpp"
#include "layout/election.hpp"
#include "runtime/clock.hpp"
#include "runtime/trace.hpp"

namespace kvferry {
namespace {

using namespace detail;

constexpr std::uint64_t kBounceBytes = 16U << 20U;

// Never destroyed: the CUDA runtime may be gone by the time static destructors run.
ContextPool& contexts() {
  static auto& pool = *new ContextPool;
  return pool;
}

/// A plan, ready to run on one device.
class Runner {
 public:
  Runner(Plan plan, Device device, Stream stream)
      : plan_(std::move(plan)), device_(device), stream_(stream) {
    if (!device.is_gpu()) return;
    const gpu::DeviceScope scope(device.index);
    upload_ = Upload(plan_, contexts(), device.index, stream);
  }

  [[nodiscard]] const Plan& plan() const { return plan_; }

  void run(Chunk chunk, std::byte* packed, bool wait) const {
    if (!device_.is_gpu()) {
      cpu::run_plan(plan_, chunk, packed);
      return;
    }
    const gpu::DeviceScope scope(device_.index);
    gpu::launch_plan(plan_, chunk, packed, upload_.image(), device_.index, stream_);
    upload_.keep_for(stream_);
    if (wait) gpu::synchronize(stream_);
  }

 private:
  Plan plan_;
  Device device_;
  Stream stream_;
  Upload upload_;
};

/// Moves a share between devices through pinned memory, which both can address.
void bounce(const Runner& gather, const Runner& scatter, int gpu_index, Stats& stats) {
  const gpu::DeviceScope scope(gpu_index);
  const ContextPool::Lease context = contexts().acquire(gpu_index, kBounceBytes);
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

/// Moves, and empties, the shares of sources on other devices than the destination's.
void move_between_devices(const std::vector<SpanPtr>& sources, std::vector<Share>& shares,
                          const SpanData& destination, Stream stream, Stats& stats) {
  const Device target = destination.cache->device;
  Device streams_device = target;
  for (const SpanPtr& source : sources) {
    if (!streams_device.is_gpu()) streams_device = source->cache->device;
  }
  for (std::size_t i = 0; i < sources.size(); ++i) {
    const Device origin = sources[i]->cache->device;
    if (origin == target || shares[i].boxes.empty()) continue;
    {
      const gpu::DeviceScope scope(streams_device.index);
      require(!gpu::capturing(stream), "a graph cannot capture a copy from ", origin, " to ",
              target);
      gpu::synchronize(stream);
    }
    const std::vector<Box> boxes = std::exchange(shares[i].boxes, {});
    bounce({Plan::gather(*sources[i], boxes), origin, origin == streams_device ? stream : Stream{}},
           {Plan::scatter(*sources[i], boxes, destination), target, stream}, streams_device.index,
           stats);
  }
}

}  // namespace

Stats copy(std::span<const Span> sources, const Span& destination, Stream stream) {
  const Trace trace("copy");
  const Time start = Clock::now();
  const std::vector<SpanPtr> from = Access::data(sources);
  const SpanData& to = *Access::data(destination);
  std::vector<Share> shares = elect_local(from, to);

  Stats stats;
  stats.bytes = to.bytes;
  if (to.bytes > 0) stats.path = "local";
  // Host memory may be pinned, and still be written by the stream that the caller named.
  if (!to.cache->device.is_gpu() && stream.handle != nullptr) gpu::synchronize(stream);
  move_between_devices(from, shares, to, stream, stats);
  Plan plan = Plan::copy(from, shares, to);
  if (plan.packed_bytes() > 0) {
    const Chunk whole = plan.whole();
    Runner(std::move(plan), to.cache->device, stream).run(whole, nullptr, stats.chunks > 0);
    ++stats.launches;
  }
  stats.move_seconds = stats.total_seconds = seconds(Clock::now() - start);
  return stats;
}

}  // namespace kvferry
