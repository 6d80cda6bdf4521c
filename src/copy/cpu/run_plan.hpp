#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "layout/plan.hpp"
#include "runtime/cpu/thread_pool.hpp"

namespace kvferry::detail::cpu {

/// One chunk of a plan between host memories, as tasks for the thread pool.
class PlanBatch : public ThreadPool::Batch {
 public:
  /// Returns the number of tasks. `plan` and `packed` must live until they have run.
  std::size_t prepare(const Plan& plan, Chunk chunk, std::byte* packed);
  void run(std::size_t task) noexcept override;

 protected:
  [[nodiscard]] Chunk part(std::size_t task) const;

 private:
  PlanView view_;
  Chunk chunk_;
  bool bypass_cache_ = false;
};

/// Runs it on the shared pool, and returns when it is done.
void run_plan(const Plan& plan, Chunk chunk, std::byte* packed);

/// Runs a plan by layer on the shared pool. Now and then it tells `on_layers` how many are
/// complete, and gives up if that returns false. Returns whether all are.
bool run_by_layer(const Plan& plan, const std::function<bool(std::uint32_t)>& on_layers);

}  // namespace kvferry::detail::cpu
