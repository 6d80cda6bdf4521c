#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "kvferry/domains.hpp"
#include "runtime/gpu.hpp"
#include "topk/problem.hpp"
#include "topk/route.hpp"

namespace kvferry::detail {

/// What a Domains owns.
class Partitions {
 public:
  static Partitions& of(const Domains& domains) { return *domains.partitions_; }

  explicit Partitions(const DomainOptions& options);

  [[nodiscard]] int gpu() const { return options_.gpu; }
  [[nodiscard]] const std::vector<topk::GpuCaps>& partition_caps() const { return partition_caps_; }

  /// Runs the problem on the partitions, ordered on `stream`, and returns true; or returns false,
  /// if the whole GPU should. Call within the GPU's scope.
  bool run(const topk::Problem& problem, Stream stream);

 private:
  using OwnedEvent = std::unique_ptr<void, void (*)(void*)>;

  static OwnedEvent make_event();

  DomainOptions options_;
  std::vector<gpu::Partition> partitions_;
  std::vector<topk::GpuCaps> partition_caps_;
  std::mutex mutex_;
  std::vector<OwnedEvent> events_;  ///< One for each partition's end, and then one for the fork.
};

}  // namespace kvferry::detail
