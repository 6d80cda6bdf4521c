#include "copy/host_plan.hpp"

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "copy/cpu/piece_walker.hpp"
#include "copy/launch.hpp"
#include "copy/pinned_memory.hpp"
#include "copy/segment_methods.hpp"
#include "copy/upload.hpp"

namespace kvferry::detail {
namespace {

// Bounds the fragment list when DMA is forced on many small fragments.
constexpr std::size_t kMaxDmaBatch = 1U << 16U;
// Counting fragments must cost far less than copying them, so the count visits about one run for
// this many bytes of the plan, and then gives up.
constexpr std::uint64_t kBytesPerCountedRun = 16U << 10U;

/// Appends a step's fragments to `list`. Stops and returns false as soon as `keep_going()` does.
template <typename KeepGoing>
bool list_fragments(const Plan& plan, const PlanStep& step, SegmentList& list,
                    const KeepGoing& keep_going) {
  const PlanView view = plan.view();
  const Piece& piece = view.piece(step.piece);
  const cpu::PieceWalker walker(view, piece, /*row_group_bytes=*/~0U, /*prefetch=*/false);
  const std::uint32_t layer_bytes = piece.rows.value * piece.row_bytes.value;
  for (std::uint32_t start = step.start; start < step.stop; start += layer_bytes) {
    // Never merge across layers: adjacent layers may be separate allocations.
    bool may_merge = false;
    const bool whole = walker.for_each_run(start, start + layer_bytes, [&](cpu::StridedRuns runs) {
      if (std::cmp_equal(runs.to_stride, runs.bytes) && runs.from_stride == runs.to_stride) {
        runs.bytes *= std::exchange(runs.count, 1);
      }
      for (; runs.count > 0;
           --runs.count, runs.from += runs.from_stride, runs.to += runs.to_stride) {
        append(list,
               {.source = reinterpret_cast<std::uintptr_t>(runs.from),
                .destination = reinterpret_cast<std::uintptr_t>(runs.to),
                .bytes = runs.bytes},
               std::exchange(may_merge, true));
        if (!keep_going()) return false;
      }
      return true;
    });
    if (!whole) return false;
  }
  return true;
}

/// The number of fragments in the plan, or `max_fragments` + 1 if there are more or if counting
/// them would take too long.
std::uint64_t count_fragments(const Plan& plan, std::uint64_t max_fragments) {
  const PlanView view = plan.view();
  std::uint64_t runs_left =
      std::max({std::uint64_t{1024}, 2 * max_fragments, plan.packed_bytes() / kBytesPerCountedRun});
  std::uint64_t count = 0;
  SegmentList list;
  // All layers of a piece fragment in the same way, so only the first is examined.
  for (std::uint32_t index = 0; index < view.pieces; ++index) {
    const Piece& piece = view.piece(index);
    const PlanStep first{.piece = index, .stop = piece.rows.value * piece.row_bytes.value};
    const std::uint64_t layers = piece.bytes / first.stop;
    list.clear();
    const auto keep_going = [&] {
      return count + list.size() * layers <= max_fragments && --runs_left > 0;
    };
    if (!list_fragments(plan, first, list, keep_going)) return max_fragments + 1;
    count += list.size() * layers;
  }
  return count;
}

MethodChoice choose_plan_method(const Plan& plan, const HostCopyConfig& config) {
  const std::uint64_t bytes = plan.payload_bytes();
  const std::uint64_t max_fragments = max_dma_fragments(config.policy, config.direction, bytes);
  const bool forced = config.policy.method != CopyMethod::automatic;
  return choose_method(config.policy, config.direction,
                       forced ? 0 : count_fragments(plan, max_fragments), bytes);
}

void enqueue_by_dma(const Plan& plan, const std::vector<PlanStep>& steps,
                    const HostCopyConfig& config, LayerSignal signal, Stats& stats) {
  PinnedMemory pinned;
  SegmentList list;
  const auto flush = [&] {
    if (list.empty()) return;
    require(pinned.resolve(list, config.direction).empty(), "the host memory is no longer pinned");
    enqueue_dma({.lists = {{.segments = list}}}, config.gpu, config.stream);
    list.clear();
    ++stats.launches;
  };
  for (const PlanStep& step : steps) {
    list_fragments(plan, step, list, [&] {
      if (list.size() >= kMaxDmaBatch) flush();
      return true;
    });
    if (signal.word == nullptr || step.layers_done == 0) continue;
    flush();
    gpu::write_word(config.stream, signal.word, signal.base + step.layers_done);
  }
  flush();
}

void enqueue_by_kernel(const Plan& plan, const std::vector<PlanStep>& steps,
                       const HostCopyConfig& config, LayerSignal signal, Stats& stats) {
  const std::span<const std::byte> image = plan.image();
  const std::size_t steps_at = image.size();
  const std::size_t counter_at = steps_at + steps.size() * sizeof(PlanStep);
  const auto fill = [&](std::byte* pinned) {
    std::memcpy(pinned, image.data(), image.size());
    std::memcpy(pinned + steps_at, steps.data(), counter_at - steps_at);
    std::memset(pinned + counter_at, 0, sizeof(std::uint32_t));
  };
  const Upload upload(counter_at + sizeof(std::uint32_t), fill, ContextPool::shared(), config.gpu,
                      config.stream);
  PlanView view = plan.view();
  view.image = upload.image();
  const unsigned sms = sms_for(plan.packed_bytes(), config.policy.max_sms, config.gpu);
  gpu::launch_steps(view, {reinterpret_cast<PlanStep*>(upload.image() + steps_at), steps.size()},
                    reinterpret_cast<std::uint32_t*>(upload.image() + counter_at), signal, sms,
                    config.stream);
  upload.keep_alive_for(config.stream);
  stats.sms = sms;
  ++stats.launches;
}

}  // namespace

void enqueue_host_plan(const Plan& plan, const HostCopyConfig& config, LayerSignal signal,
                       Stats& stats) {
  const gpu::DeviceScope scope(config.gpu);
  const std::vector<PlanStep> steps = plan.steps();
  const MethodChoice choice = choose_plan_method(plan, config);
  (choice.method == CopyMethod::dma ? enqueue_by_dma : enqueue_by_kernel)(plan, steps, config,
                                                                          signal, stats);
  note_method(stats, choice);
}

}  // namespace kvferry::detail
