#include "copy/host_plan.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include "copy/cpu/piece_walker.hpp"
#include "copy/launch.hpp"
#include "copy/pinned_memory.hpp"
#include "copy/segment_methods.hpp"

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
      std::max({std::uint64_t{1024}, 2 * max_fragments, plan.linear_bytes() / kBytesPerCountedRun});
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

void enqueue_by_dma(const Plan& plan, const HostCopyConfig& config, LayerSignal signal,
                    Stats& stats) {
  PinnedMemory pinned;
  SegmentList list;
  const auto flush = [&] {
    if (list.empty()) return;
    require(pinned.resolve(list, config.direction).empty(), "the host memory is no longer pinned");
    enqueue_dma({.lists = {{.segments = list}}}, config.gpu, config.stream);
    list.clear();
    ++stats.launches;
  };
  for (const PlanStep& step : plan.steps()) {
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

/// A kernel's inputs, laid end to end for one upload.
class KernelInputs {
 public:
  /// Returns the items' offset.
  template <typename T>
  std::size_t append(std::span<const T> items) {
    const std::size_t offset = append_zeros(items.size_bytes());
    std::ranges::copy(std::as_bytes(items), bytes_.data() + offset);
    return offset;
  }
  std::size_t append_zeros(std::size_t bytes) {
    constexpr std::size_t kAlignment = 16;
    const std::size_t offset = (bytes_.size() + kAlignment - 1) / kAlignment * kAlignment;
    bytes_.resize(offset + bytes);
    return offset;
  }
  [[nodiscard]] Upload upload(int gpu, Stream stream) const {
    return {bytes_, ContextPool::shared(), gpu, stream};
  }

 private:
  std::vector<std::byte> bytes_;
};

SpillCounts enqueue_by_kernel(const Plan& plan, const packing::PagePacking& pages,
                              const HostCopyConfig& config, LayerSignal signal, Stats& stats) {
  const std::vector<PlanStep> steps = plan.steps();
  const std::size_t spilled_bytes = pages.counters() * sizeof(std::uint32_t);
  KernelInputs inputs;
  inputs.append(plan.image());
  const std::size_t steps_at = inputs.append(std::span(steps));
  const std::size_t pieces_at = inputs.append(pages.pieces());
  const std::size_t counter_at = inputs.append_zeros(sizeof(std::uint32_t));
  const std::size_t spilled_at = inputs.append_zeros(spilled_bytes);
  Upload upload = inputs.upload(config.gpu, config.stream);

  std::byte* uploaded = upload.image();
  PlanView view = plan.view();
  view.image = uploaded;
  const StepList list{.steps = reinterpret_cast<PlanStep*>(uploaded + steps_at),
                      .count = static_cast<std::uint32_t>(steps.size()),
                      .tile_counter = reinterpret_cast<std::uint32_t*>(uploaded + counter_at),
                      .signal = signal};
  const unsigned sms =
      sms_for(plan.linear_bytes(), max_sms(config.policy, config.direction), config.gpu);
  if (pages.empty()) {
    gpu::launch_steps(view, list, sms, config.stream);
  } else {
    gpu::launch_packed_steps(view, list, pages.direction(),
                             reinterpret_cast<const packing::PackedPiece*>(uploaded + pieces_at),
                             reinterpret_cast<std::uint32_t*>(uploaded + spilled_at), sms,
                             config.gpu, config.stream);
  }
  std::byte* spilled = upload.pinned() + spilled_at;
  if (spilled_bytes > 0)
    gpu::copy_async(spilled, uploaded + spilled_at, spilled_bytes, config.stream);
  upload.keep_alive_for(config.stream);
  stats.sms = sms;
  ++stats.launches;
  if (spilled_bytes == 0) return {};
  return {.counts = {reinterpret_cast<const std::uint32_t*>(spilled), pages.counters()},
          .owner = std::move(upload)};
}

}  // namespace

void enqueue_host_plan(const Plan& plan, const HostCopyConfig& config, LayerSignal signal,
                       Stats& stats) {
  const gpu::DeviceScope scope(config.gpu);
  const MethodChoice choice = choose_plan_method(plan, config);
  if (choice.method == CopyMethod::dma) {
    enqueue_by_dma(plan, config, signal, stats);
  } else {
    enqueue_by_kernel(plan, {}, config, signal, stats);
  }
  note_method(stats, choice);
}

SpillCounts enqueue_packed_plan(const Plan& plan, const packing::PagePacking& pages,
                                const HostCopyConfig& config, LayerSignal signal, Stats& stats) {
  const gpu::DeviceScope scope(config.gpu);
  note_method(stats, {.method = CopyMethod::kernel, .reason = "the pages are packed"});
  return enqueue_by_kernel(plan, pages, config, signal, stats);
}

}  // namespace kvferry::detail
