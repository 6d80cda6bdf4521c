#include <algorithm>
#include <limits>
#include <map>
#include <numeric>
#include <utility>

#include "copy/buffer_map.hpp"
#include "copy/cpu/run_segments.hpp"
#include "copy/pinned_memory.hpp"
#include "copy/segment_engines.hpp"
#include "runtime/clock.hpp"
#include "runtime/context_pool.hpp"
#include "runtime/trace.hpp"

namespace kvferry {
namespace {

using namespace detail;

std::uint64_t bytes_of(const SegmentList& segments) {
  return std::transform_reduce(segments.begin(), segments.end(), std::uint64_t{0}, std::plus{},
                               [](const Segment& segment) { return segment.bytes; });
}

void join(SegmentList& list, SegmentList more) {
  if (list.empty()) {
    list = std::move(more);
  } else {
    list.insert(list.end(), more.begin(), more.end());
  }
}

/// All that one GPU does of a batch: at most one launch and one DMA batch, and then the bounces.
/// Use it within that GPU's scope.
class GpuBatch {
 public:
  GpuBatch(int gpu, Stream stream, const CopyPolicy& policy, Stats& stats)
      : gpu_(gpu), stream_(stream), policy_(policy), stats_(&stats) {}

  void run(const std::vector<Traffic*>& all) {
    require(!gpu::capturing(stream_), "a graph cannot capture copy_segments");
    std::vector<std::pair<Direction, SegmentList>> pageable;
    for (Traffic* traffic : all) {
      if (traffic->from.is_gpu() && traffic->to.is_gpu()) {
        join(traffic->from == traffic->to ? for_kernel_ : for_dma_, std::move(traffic->segments));
        continue;
      }
      const Direction direction = traffic->to.is_gpu() ? Direction::to_gpu : Direction::to_host;
      pageable.emplace_back(direction, PinnedMemory().resolve(traffic->segments, direction));
      const std::uint64_t bytes = traffic->bytes - bytes_of(pageable.back().second);
      if (bytes > 0) note_engine(*stats_, add(std::move(traffic->segments), bytes, direction));
    }
    enqueue();
    for (auto& [direction, segments] : pageable) bounce(std::move(segments), direction);
  }

 private:
  Choice add(SegmentList pinned, std::uint64_t bytes, Direction direction) {
    Choice choice = choose_engine(policy_, direction, pinned.size(), bytes);
    if (choice.engine == Engine::kernel) host_bytes_ += bytes;
    join(choice.engine == Engine::kernel ? for_kernel_ : for_dma_, std::move(pinned));
    return choice;
  }

  void enqueue() {
    if (!for_kernel_.empty()) {
      const bool capped = std::exchange(host_bytes_, 0) > 0;
      const unsigned sms = sms_for(
          bytes_of(for_kernel_), capped ? policy_.max_sms : std::numeric_limits<int>::max(), gpu_);
      enqueue_kernel(std::exchange(for_kernel_, {}), sms, gpu_, stream_);
      if (capped) stats_->sms = std::max<std::uint64_t>(stats_->sms, sms);
      ++stats_->launches;
    }
    if (!for_dma_.empty()) {
      enqueue_dma(std::exchange(for_dma_, {}), gpu_, stream_);
      ++stats_->launches;
    }
  }

  void bounce(SegmentList segments, Direction direction) {
    if (segments.empty()) return;
    const ContextPool::Lease context = ContextPool::shared().acquire(gpu_, kBounceBytes);
    const auto buffer = reinterpret_cast<std::uintptr_t>(context->pinned(kBounceBytes));
    const bool to_gpu = direction == Direction::to_gpu;
    gpu::synchronize(stream_);
    for (auto next = segments.begin(); next != segments.end(); ++stats_->chunks) {
      SegmentList in;
      SegmentList out;
      for (std::uint64_t used = 0; used < kBounceBytes && next != segments.end();) {
        const std::uint64_t bytes = std::min(next->bytes, kBounceBytes - used);
        in.push_back({.source = next->source, .destination = buffer + used, .bytes = bytes});
        out.push_back({.source = buffer + used, .destination = next->destination, .bytes = bytes});
        used += (bytes + 15) / 16 * 16;
        next->source += bytes;
        next->destination += bytes;
        next->bytes -= bytes;
        if (next->bytes == 0) ++next;
      }
      if (to_gpu) cpu::run_segments(in);
      add(to_gpu ? out : in, bytes_of(in), direction);
      enqueue();
      gpu::synchronize(stream_);
      if (!to_gpu) cpu::run_segments(out);
    }
    stats_->staging_bytes = kBounceBytes;
    note_engine(*stats_, "bounce", kPageable);
  }

  int gpu_;
  Stream stream_;
  CopyPolicy policy_;
  Stats* stats_;
  SegmentList for_kernel_;
  SegmentList for_dma_;
  std::uint64_t host_bytes_ = 0;  ///< Of those for the kernel.
};

}  // namespace

Stats copy_segments(const Segments& segments, const Buffers& buffers, Stream stream,
                    const CopyOptions& options) {
  const Trace trace("copy");
  const Time start = Clock::now();
  validate(options.policy);
  const BufferMap& map = BufferMap::of(buffers);
  std::vector<Traffic> all = map.sort(segments);
  const Device own =
      stream.handle == nullptr ? map.first_gpu() : Device::gpu(gpu::device_of(stream));

  Stats stats;
  std::map<int, std::vector<Traffic*>> by_gpu;
  const Traffic* on_cpu = nullptr;
  bool elsewhere = false;  // Whether some of it involves more than `stream` can order.
  for (Traffic& traffic : all) {
    stats.bytes += traffic.bytes;
    const Device worker = traffic.to.is_gpu() ? traffic.to : traffic.from;
    elsewhere = elsewhere || worker != own || (traffic.from.is_gpu() && traffic.from != own);
    if (worker.is_gpu()) {
      by_gpu[worker.index].push_back(&traffic);
    } else {
      on_cpu = &traffic;
    }
  }
  const auto finish = [&](int gpu) {
    const gpu::DeviceScope scope(gpu);
    const Stream used = Device::gpu(gpu) == own ? stream : Stream{};
    require(!gpu::capturing(used), "a graph cannot capture copy_segments");
    gpu::synchronize(used);
  };
  if (elsewhere && own.is_gpu()) finish(own.index);
  for (const auto& [gpu, traffic] : by_gpu) {
    const gpu::DeviceScope scope(gpu);
    GpuBatch(gpu, Device::gpu(gpu) == own ? stream : Stream{}, options.policy, stats).run(traffic);
  }
  if (on_cpu != nullptr) {
    cpu::run_segments(on_cpu->segments);
    ++stats.launches;
  }
  if (elsewhere || (!stats.engine.empty() && !options.non_blocking)) {
    for (const auto& [gpu, traffic] : by_gpu) finish(gpu);
  }
  if (stats.bytes > 0) stats.path = "local";
  stats.move_seconds = stats.total_seconds = seconds(Clock::now() - start);
  return stats;
}

}  // namespace kvferry
