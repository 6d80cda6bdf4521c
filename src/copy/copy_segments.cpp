// Implements `kvferry::copy_segments`.
#include <algorithm>
#include <iterator>
#include <limits>
#include <map>
#include <numeric>
#include <optional>
#include <utility>

#include "copy/buffer_map.hpp"
#include "copy/cpu/run_segments.hpp"
#include "copy/pinned_memory.hpp"
#include "copy/segment_methods.hpp"
#include "runtime/clock.hpp"
#include "runtime/context_pool.hpp"
#include "runtime/trace.hpp"

namespace kvferry {
namespace {

using namespace detail;

// Each thread reuses the lists of its last batch, up to this many segments: faulting in fresh
// memory would cost more than all the checks.
constexpr std::size_t kMaxCachedSegments = 1U << 21U;

std::uint64_t bytes_of(const SegmentList& segments) {
  return std::transform_reduce(segments.begin(), segments.end(), std::uint64_t{0}, std::plus{},
                               [](const Segment& segment) { return segment.bytes; });
}

/// One GPU's part of a batch: at most one kernel launch and one DMA batch, followed by the copies
/// through the bounce buffer. Use within a `DeviceScope` for that GPU.
class GpuBatch {
 public:
  GpuBatch(int gpu, Stream stream, const CopyPolicy& policy, Stats& stats)
      : gpu_(gpu), stream_(stream), policy_(policy), stats_(&stats) {}

  void run(const std::vector<SegmentGroup*>& all) {
    require(!gpu::capturing(stream_), "a graph cannot capture copy_segments");
    std::map<CopyDirection, SegmentLists> pinned;
    std::map<CopyDirection, SegmentList> pageable;
    PinnedMemory memory;
    for (SegmentGroup* group : all) {
      if (group->from.is_gpu() && group->to.is_gpu()) {
        SegmentLists& lists = group->from == group->to ? for_kernel_ : for_dma_;
        lists.add({.segments = group->segments}, group->bytes);
        continue;
      }
      const CopyDirection direction =
          group->to.is_gpu() ? CopyDirection::to_gpu : CopyDirection::to_host;
      std::uint64_t bytes = group->bytes;
      if (!memory.covers_in_one_range(group->host_start, group->host_stop)) {
        const SegmentList rest = memory.resolve(group->segments, direction);
        std::ranges::copy(rest, std::back_inserter(pageable[direction]));
        bytes -= bytes_of(rest);
      }
      if (bytes == 0) continue;
      pinned[direction].add({.segments = group->segments, .to_host = !group->to.is_gpu()}, bytes);
    }
    for (const auto& [direction, lists] : pinned) note_method(*stats_, add(lists, direction));
    enqueue();
    for (auto& [direction, segments] : pageable) bounce(std::move(segments), direction);
  }

 private:
  /// Queues `pinned` for the kernel or for DMA. The lists must stay alive until `enqueue`.
  MethodChoice add(const SegmentLists& pinned, CopyDirection direction) {
    MethodChoice choice = choose_method(policy_, direction, pinned.count, pinned.bytes);
    if (choice.method == CopyMethod::kernel) {
      max_sms_ = std::max(max_sms_.value_or(0), max_sms(policy_, direction));
    }
    (choice.method == CopyMethod::kernel ? for_kernel_ : for_dma_).add(pinned);
    return choice;
  }

  void enqueue() {
    if (for_kernel_.count > 0) {
      const int limit = max_sms_.value_or(std::numeric_limits<int>::max());
      const unsigned sms = sms_for(for_kernel_.bytes, limit, gpu_);
      enqueue_kernel(std::exchange(for_kernel_, {}), sms, gpu_, stream_);
      if (max_sms_) stats_->sms = std::max<std::uint64_t>(stats_->sms, sms);
      ++stats_->launches;
    }
    if (for_dma_.count > 0) {
      enqueue_dma(std::exchange(for_dma_, {}), gpu_, stream_);
      ++stats_->launches;
    }
  }

  void bounce(SegmentList segments, CopyDirection direction) {
    if (segments.empty()) return;
    const ContextPool::PooledContext context = ContextPool::shared().acquire(gpu_, kBounceBytes);
    const auto buffer = reinterpret_cast<std::uintptr_t>(context->pinned(kBounceBytes));
    const bool to_gpu = direction == CopyDirection::to_gpu;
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
      SegmentLists lists;
      lists.add({.segments = to_gpu ? out : in, .to_host = !to_gpu}, bytes_of(in));
      add(lists, direction);
      enqueue();
      gpu::synchronize(stream_);
      if (!to_gpu) cpu::run_segments(out);
    }
    stats_->staging_bytes = kBounceBytes;
    note_method(*stats_, "bounce", kPageableReason);
  }

  int gpu_;
  Stream stream_;
  CopyPolicy policy_;
  Stats* stats_;
  SegmentLists for_kernel_;
  SegmentLists for_dma_;
  std::optional<int> max_sms_;  ///< Set if the kernel accesses host memory.
};

}  // namespace

Stats copy_segments(const Segments& segments, const Buffers& buffers, Stream stream,
                    const CopyOptions& options) {
  const Trace trace("copy");
  const Time start = Clock::now();
  validate(options.policy);
  const BufferMap& map = BufferMap::of(buffers);
  thread_local std::vector<SegmentGroup> spare;
  std::vector<SegmentGroup> all = map.group_by_device(segments, std::exchange(spare, {}));
  const Device stream_gpu =
      stream.handle == nullptr ? map.first_gpu() : Device::gpu(gpu::device_of(stream));

  Stats stats;
  std::map<int, std::vector<SegmentGroup*>> by_gpu;
  std::vector<const SegmentGroup*> on_cpu;
  bool needs_sync = false;  // Whether the batch involves work that `stream` cannot order.
  for (SegmentGroup& group : all) {
    stats.bytes += group.bytes;
    const Device worker = group.to.is_gpu() ? group.to : group.from;
    needs_sync =
        needs_sync || worker != stream_gpu || (group.from.is_gpu() && group.from != stream_gpu);
    if (worker.is_gpu()) {
      by_gpu[worker.index].push_back(&group);
    } else {
      on_cpu.push_back(&group);
    }
  }
  const auto synchronize_gpu = [&](int gpu) {
    const gpu::DeviceScope scope(gpu);
    const Stream used = Device::gpu(gpu) == stream_gpu ? stream : Stream{};
    require(!gpu::capturing(used), "a graph cannot capture copy_segments");
    gpu::synchronize(used);
  };
  if (needs_sync && stream_gpu.is_gpu()) synchronize_gpu(stream_gpu.index);
  for (const auto& [gpu, group] : by_gpu) {
    const gpu::DeviceScope scope(gpu);
    GpuBatch(gpu, Device::gpu(gpu) == stream_gpu ? stream : Stream{}, options.policy, stats)
        .run(group);
  }
  for (const SegmentGroup* group : on_cpu) cpu::run_segments(group->segments);
  if (!on_cpu.empty()) ++stats.launches;
  if (needs_sync || (!stats.method.empty() && !options.non_blocking)) {
    for (const auto& [gpu, group] : by_gpu) synchronize_gpu(gpu);
  }
  if (segments.sizes.size() <= kMaxCachedSegments) spare = std::move(all);
  if (stats.bytes > 0) stats.path = "local";
  stats.move_seconds = stats.total_seconds = seconds(Clock::now() - start);
  return stats;
}

}  // namespace kvferry
