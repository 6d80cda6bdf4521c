#include "copy/host_plan.hpp"

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "copy/cpu/walk.hpp"
#include "copy/launch.hpp"
#include "copy/pinned_memory.hpp"
#include "copy/segment_methods.hpp"
#include "copy/upload.hpp"

namespace kvferry::detail {
namespace {

// DMA that is forced on small fragments goes in batches of this many, which bounds their list.
constexpr std::size_t kMostInBatch = 1U << 16U;
// Finding large fragments must cost far less than moving them, so it looks at no finer grain.
constexpr std::uint64_t kBytesPerLook = 16U << 10U;

/// Appends a step's fragments to `list`, for as long as `go_on()` says so. Returns whether it did.
template <typename GoOn>
bool list_fragments(const Plan& plan, const Step& step, SegmentList& list, const GoOn& go_on) {
  const PlanView view = plan.view();
  const Piece& piece = view.piece(step.piece);
  const cpu::Walk walk(view, piece, ~0U, false);
  const std::uint32_t layer_bytes = piece.rows.value * piece.row_bytes.value;
  for (std::uint32_t start = step.start; start < step.stop; start += layer_bytes) {
    bool may_merge = false;  // Layers may be neighbours, and yet allocations of their own.
    const bool whole = walk.each(start, start + layer_bytes, [&](cpu::Strided runs) {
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
        if (!go_on()) return false;
      }
      return true;
    });
    if (!whole) return false;
  }
  return true;
}

/// The plan's fragments, or `most` + 1 if there are more or they are too fine to count.
std::uint64_t count_fragments(const Plan& plan, std::uint64_t most) {
  const PlanView view = plan.view();
  std::uint64_t looks =
      std::max({std::uint64_t{1024}, 2 * most, plan.packed_bytes() / kBytesPerLook});
  std::uint64_t count = 0;
  SegmentList list;
  // All layers of a piece fall into fragments alike, so the first stands for them.
  for (std::uint32_t index = 0; index < view.pieces; ++index) {
    const Piece& piece = view.piece(index);
    const Step first{.piece = index, .stop = piece.rows.value * piece.row_bytes.value};
    const std::uint64_t layers = piece.bytes / first.stop;
    list.clear();
    const auto go_on = [&] { return count + list.size() * layers <= most && --looks > 0; };
    if (!list_fragments(plan, first, list, go_on)) return most + 1;
    count += list.size() * layers;
  }
  return count;
}

Choice choose(const Plan& plan, const HostRoute& route) {
  const std::uint64_t bytes = plan.payload_bytes();
  const std::uint64_t most = most_dma_fragments(route.policy, route.direction, bytes);
  const bool forced = route.policy.method != CopyMethod::automatic;
  return choose_method(route.policy, route.direction, forced ? 0 : count_fragments(plan, most),
                       bytes);
}

void by_dma(const Plan& plan, const std::vector<Step>& steps, const HostRoute& route, Signal signal,
            Stats& stats) {
  PinnedMemory pinned;
  SegmentList list;
  const auto flush = [&] {
    if (list.empty()) return;
    require(pinned.resolve(list, route.direction).empty(), "the host memory is no longer pinned");
    enqueue_dma({.lists = {{.segments = list}}}, route.gpu, route.stream);
    list.clear();
    ++stats.launches;
  };
  for (const Step& step : steps) {
    list_fragments(plan, step, list, [&] {
      if (list.size() >= kMostInBatch) flush();
      return true;
    });
    if (signal.word == nullptr || step.layers_done == 0) continue;
    flush();
    gpu::write_word(route.stream, signal.word, signal.base + step.layers_done);
  }
  flush();
}

void by_kernel(const Plan& plan, const std::vector<Step>& steps, const HostRoute& route,
               Signal signal, Stats& stats) {
  const std::span<const std::byte> image = plan.image();
  const std::size_t steps_at = image.size();
  const std::size_t zero_at = steps_at + steps.size() * sizeof(Step);
  const auto fill = [&](std::byte* pinned) {
    std::memcpy(pinned, image.data(), image.size());
    std::memcpy(pinned + steps_at, steps.data(), zero_at - steps_at);
    std::memset(pinned + zero_at, 0, sizeof(std::uint32_t));
  };
  const Upload upload(zero_at + sizeof(std::uint32_t), fill, ContextPool::shared(), route.gpu,
                      route.stream);
  PlanView view = plan.view();
  view.image = upload.image();
  const unsigned sms = sms_for(plan.packed_bytes(), route.policy.max_sms, route.gpu);
  gpu::launch_steps(view, {reinterpret_cast<Step*>(upload.image() + steps_at), steps.size()},
                    reinterpret_cast<std::uint32_t*>(upload.image() + zero_at), signal, sms,
                    route.stream);
  upload.keep_for(route.stream);
  stats.sms = sms;
  ++stats.launches;
}

}  // namespace

void enqueue_host_plan(const Plan& plan, const HostRoute& route, Signal signal, Stats& stats) {
  const gpu::DeviceScope scope(route.gpu);
  const std::vector<Step> steps = plan.steps();
  const Choice choice = choose(plan, route);
  (choice.method == CopyMethod::dma ? by_dma : by_kernel)(plan, steps, route, signal, stats);
  note_method(stats, choice);
}

}  // namespace kvferry::detail
