#include "copy/cpu/run_plan.hpp"

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <tuple>
#include <vector>

#include "copy/cpu/piece_walker.hpp"

namespace kvferry::detail::cpu {
namespace {

// A larger copy uses streaming stores; it would only evict everything else from the CPU's caches.
constexpr std::uint64_t kBypassBytes = 8U << 20U;

/// The steps of a plan, cut into tasks. Tasks start in order, but may end in any order.
class StepBatch final : public ThreadPool::Batch {
 public:
  StepBatch(const Plan& plan, const std::function<bool(std::uint32_t)>& on_layers)
      : plan_(&plan), on_layers_(&on_layers), unfinished_(plan.layers().size() + 1) {
    std::uint32_t layer = 0;
    for (const PlanStep& step : plan.steps()) {
      const std::uint64_t origin = plan.view().piece(step.piece).packed_start;
      for (std::uint64_t at = step.start; at < step.stop; at += kTaskBytes) {
        const std::uint64_t stop = std::min<std::uint64_t>(step.stop, at + kTaskBytes);
        tasks_.push_back({.chunk = {.start = origin + at, .stop = origin + stop}, .layer = layer});
        ++unfinished_[layer];
      }
      layer = std::max(layer, step.layers_done);
    }
  }

  bool run_all() {
    // Handing a small plan to the pool would take longer than copying it here.
    if (plan_->packed_bytes() > kTaskBytes) {
      ThreadPool::shared().run(*this, tasks_.size());
    } else {
      for (std::size_t task = 0; task < tasks_.size(); ++task) run(task);
    }
    return layers_done_ == plan_->layers().size();
  }

  void run(std::size_t task) noexcept override {
    if (stopped_) return;
    PlanBatch batch;
    batch.prepare(*plan_, tasks_[task].chunk, nullptr);
    batch.run(0);
    const std::scoped_lock lock(mutex_);
    --unfinished_[tasks_[task].layer];
    while (layers_done_ < plan_->layers().size() && unfinished_[layers_done_] == 0) ++layers_done_;
    if (!(*on_layers_)(layers_done_)) stopped_ = true;
  }

 private:
  struct Task {
    Chunk chunk;
    std::uint32_t layer;
  };

  const Plan* plan_;
  const std::function<bool(std::uint32_t)>* on_layers_;
  std::vector<Task> tasks_;
  std::mutex mutex_;
  std::vector<std::size_t> unfinished_;
  std::uint32_t layers_done_ = 0;
  std::atomic<bool> stopped_{false};
};

}  // namespace

std::size_t PlanBatch::prepare(const Plan& plan, Chunk chunk, std::byte* packed,
                               std::uint64_t task_bytes) {
  view_ = plan.view(chunk, packed);
  chunk_ = chunk;
  bypass_cache_ = plan.packed_bytes() > kBypassBytes;
  task_bytes_ = task_bytes;
  return (chunk.size() + task_bytes - 1) / task_bytes;
}

Chunk PlanBatch::chunk_of(std::size_t task) const {
  const std::uint64_t start = chunk_.start + task * task_bytes_;
  return {.start = start, .stop = std::min(chunk_.stop, start + task_bytes_)};
}

void PlanBatch::run(std::size_t task) noexcept {
  view_.for_each_piece(
      chunk_of(task), [&](const Piece& piece, std::uint32_t from, std::uint32_t to) {
        // Packed bytes are read again at once, so they should stay in the CPU's cache.
        const bool writes_packed_bytes = piece.destination.bases == 0;
        const bool bypass = bypass_cache_ && !writes_packed_bytes;
        std::ignore = PieceWalker(view_, piece, PieceWalker::kRowGroupBytes, bypass)
                          .for_each_run(from, to, [&](StridedRuns runs) {
                            copy_strided(runs, bypass);
                            return true;
                          });
      });
  publish_stores();
}

void run_plan(const Plan& plan, Chunk chunk, std::byte* packed) {
  PlanBatch batch;
  const std::size_t tasks = batch.prepare(plan, chunk, packed);
  if (tasks == 1) {
    batch.run(0);  // Small copies never start the pool.
  } else if (tasks > 1) {
    ThreadPool::shared().run(batch, tasks);
  }
}

bool run_by_layer(const Plan& plan, const std::function<bool(std::uint32_t)>& on_layers) {
  return StepBatch(plan, on_layers).run_all();
}

}  // namespace kvferry::detail::cpu
