// Runs plans on the CPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "layout/plan.hpp"
#include "runtime/cpu/thread_pool.hpp"

namespace kvferry::detail::cpu {

/// One chunk of a host-to-host plan, as tasks for the thread pool.
class PlanBatch : public ThreadPool::Batch {
 public:
  /// Returns the number of tasks. `plan` and `packed` must live until the tasks have run.
  std::size_t prepare(const Plan& plan, Chunk chunk, std::byte* packed,
                      std::uint64_t task_bytes = kTaskBytes);
  void run(std::size_t task) noexcept override;

 protected:
  [[nodiscard]] Chunk chunk_of(std::size_t task) const;

 private:
  PlanView view_;
  Chunk chunk_;
  std::uint64_t task_bytes_ = kTaskBytes;
  bool bypass_cache_ = false;
};

/// Runs `chunk` of the plan on the shared pool, and waits.
void run_plan(const Plan& plan, Chunk chunk, std::byte* packed);

/// Runs a `by_layer` plan on the shared pool. After each task, calls `on_layers` with the number of
/// complete layers, and stops if that returns false. Returns whether all layers are complete.
bool run_by_layer(const Plan& plan, const std::function<bool(std::uint32_t)>& on_layers);

}  // namespace kvferry::detail::cpu
