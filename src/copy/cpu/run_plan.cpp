#include "copy/cpu/run_plan.hpp"

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <tuple>
#include <vector>

#include "copy/cpu/piece_walker.hpp"
#include "copy/cpu/run_packed.hpp"

namespace kvferry::detail::cpu {
namespace {

/// The steps of a plan, cut into tasks. Tasks start in order, but may end in any order.
class StepBatch final : public ThreadPool::Batch {
 public:
  StepBatch(const Plan& plan, const packing::PagePacking& pages, std::span<std::uint32_t> spilled,
            const std::function<bool(std::uint32_t)>& on_layers)
      : plan_(&plan),
        spilled_(spilled),
        on_layers_(&on_layers),
        unfinished_(plan.layers().size() + 1) {
    std::uint32_t layer = 0;
    for (const PlanStep& step : plan.steps()) {
      if (!pages.empty() && pages.pieces()[step.piece].is_packed()) {
        const packing::PackedPiece& piece = pages.pieces()[step.piece];
        add_tasks({.range = {.stop = piece.tiles_per_layer()},
                   .layer = layer,
                   .packed = &piece,
                   .piece_layer = step.layer},
                  kTaskBytes / packing::kTileBytes);
      } else {
        const std::uint64_t origin = plan.view().piece(step.piece).linear_start;
        add_tasks(
            {.range = {.start = origin + step.start, .stop = origin + step.stop}, .layer = layer},
            kTaskBytes);
      }
      layer = std::max(layer, step.layers_done);
    }
  }

  bool run_all() {
    // Handing a small plan to the pool would take longer than copying it here.
    if (plan_->linear_bytes() > kTaskBytes) {
      ThreadPool::shared().run(*this, tasks_.size());
    } else {
      for (std::size_t task = 0; task < tasks_.size(); ++task) run(task);
    }
    return layers_done_ == plan_->layers().size();
  }

  void run(std::size_t task) noexcept override {
    if (stopped_) return;
    const auto& [range, layer, packed, piece_layer] = tasks_[task];
    if (packed != nullptr) {
      run_tiles(*plan_, *packed, piece_layer, static_cast<std::uint32_t>(range.start),
                static_cast<std::uint32_t>(range.stop), spilled_);
    } else {
      run_on_this_thread(*plan_, range, nullptr);
    }
    publish_stores();
    const std::scoped_lock lock(mutex_);
    --unfinished_[layer];
    while (layers_done_ < plan_->layers().size() && unfinished_[layers_done_] == 0) ++layers_done_;
    if (!(*on_layers_)(layers_done_)) stopped_ = true;
  }

 private:
  struct Task {
    Chunk range;  ///< Bytes of the linear order, or tiles of one layer of `packed`.
    std::uint32_t layer = 0;
    const packing::PackedPiece* packed = nullptr;
    std::uint32_t piece_layer = 0;
  };

  void add_tasks(const Task& whole, std::uint64_t size) {
    for (std::uint64_t at = whole.range.start; at < whole.range.stop; at += size) {
      tasks_.emplace_back(whole).range = {.start = at,
                                          .stop = std::min(whole.range.stop, at + size)};
      ++unfinished_[whole.layer];
    }
  }

  const Plan* plan_;
  std::span<std::uint32_t> spilled_;
  const std::function<bool(std::uint32_t)>* on_layers_;
  std::vector<Task> tasks_;
  std::mutex mutex_;
  std::vector<std::size_t> unfinished_;
  std::uint32_t layers_done_ = 0;
  std::atomic<bool> stopped_{false};
};

}  // namespace

void run_on_this_thread(const Plan& plan, Chunk chunk, std::byte* linear) {
  const PlanView view = plan.view(chunk, linear);
  view.for_each_piece(chunk, [&](const Piece& piece, std::uint32_t from, std::uint32_t to) {
    // Staged bytes are read again at once, so they should stay in the CPU's cache.
    const bool gathers = piece.destination.bases == 0;
    const bool bypass = bypasses_cache(plan) && !gathers;
    std::ignore = PieceWalker(view, piece, PieceWalker::kRowGroupBytes, bypass)
                      .for_each_run(from, to, [&](StridedRuns runs) {
                        copy_strided(runs, bypass);
                        return true;
                      });
  });
}

std::size_t PlanBatch::prepare(const Plan& plan, Chunk chunk, std::byte* linear,
                               std::uint64_t task_bytes) {
  plan_ = &plan;
  chunk_ = chunk;
  linear_ = linear;
  task_bytes_ = task_bytes;
  return (chunk.size() + task_bytes - 1) / task_bytes;
}

Chunk PlanBatch::chunk_of(std::size_t task) const {
  const std::uint64_t start = chunk_.start + task * task_bytes_;
  return {.start = start, .stop = std::min(chunk_.stop, start + task_bytes_)};
}

void PlanBatch::run(std::size_t task) noexcept {
  const Chunk part = chunk_of(task);
  run_on_this_thread(*plan_, part,
                     linear_ == nullptr ? nullptr : linear_ + (part.start - chunk_.start));
  publish_stores();
}

void run_plan(const Plan& plan, Chunk chunk, std::byte* linear) {
  PlanBatch batch;
  const std::size_t tasks = batch.prepare(plan, chunk, linear);
  if (tasks == 1) {
    batch.run(0);  // Small copies never start the pool.
  } else if (tasks > 1) {
    ThreadPool::shared().run(batch, tasks);
  }
}

bool run_by_layer(const Plan& plan, const packing::PagePacking& pages,
                  std::span<std::uint32_t> spilled,
                  const std::function<bool(std::uint32_t)>& on_layers) {
  return StepBatch(plan, pages, spilled, on_layers).run_all();
}

}  // namespace kvferry::detail::cpu
