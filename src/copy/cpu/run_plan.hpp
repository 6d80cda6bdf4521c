// Runs plans on the CPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>

#include "copy/page_packing.hpp"
#include "layout/plan.hpp"
#include "runtime/cpu/thread_pool.hpp"

namespace kvferry::detail::cpu {

/// Whether the plan writes caches with streaming stores. A large copy would otherwise only evict
/// everything else from the CPU's caches.
inline bool bypasses_cache(const Plan& plan) { return plan.linear_bytes() > 8U << 20U; }

/// Runs `chunk` of the plan. `linear` is as for `Plan::view`. Call `publish_stores` afterwards.
void run_on_this_thread(const Plan& plan, Chunk chunk, std::byte* linear);

/// One chunk of a host-to-host plan, as tasks for the thread pool.
class PlanBatch : public ThreadPool::Batch {
 public:
  /// Returns the number of tasks. `plan` and `linear` must live until the tasks have run.
  std::size_t prepare(const Plan& plan, Chunk chunk, std::byte* linear,
                      std::uint64_t task_bytes = kTaskBytes);
  void run(std::size_t task) noexcept override;

 protected:
  [[nodiscard]] Chunk chunk_of(std::size_t task) const;

 private:
  const Plan* plan_ = nullptr;
  Chunk chunk_;
  std::byte* linear_ = nullptr;
  std::uint64_t task_bytes_ = kTaskBytes;
};

/// Runs `chunk` of the plan on the shared pool, and waits.
void run_plan(const Plan& plan, Chunk chunk, std::byte* linear);

/// Runs a `by_layer` plan on the shared pool. After each task, calls `on_layers` with the number of
/// complete layers, and stops if that returns false. Returns whether all layers are complete.
/// `spilled` has the counters of `pages`, which must start at 0.
bool run_by_layer(const Plan& plan, const packing::PagePacking& pages,
                  std::span<std::uint32_t> spilled,
                  const std::function<bool(std::uint32_t)>& on_layers);

}  // namespace kvferry::detail::cpu
