#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "kvferry/domains.hpp"
#include "runtime/gpu.hpp"
#include "topk/problem.hpp"
#include "topk/route.hpp"

namespace kvferry::detail {

/// The implementation of `Domains`: the SM partitions, and the events that fork and join them.
class Partitions {
 public:
  static Partitions& of(const Domains& domains) { return *domains.partitions_; }

  explicit Partitions(const DomainOptions& options);

  [[nodiscard]] int gpu() const { return options_.gpu; }
  [[nodiscard]] const std::vector<topk::GpuCaps>& partition_caps() const { return partition_caps_; }

  /// Runs the problem on the partitions, ordered on `stream`. Returns false, and enqueues nothing,
  /// if the whole GPU should run it instead. Call within a `DeviceScope`.
  bool run(const topk::Problem& problem, Stream stream);

 private:
  using OwnedEvent = std::unique_ptr<void, void (*)(void*)>;

  static OwnedEvent make_event();

  DomainOptions options_;
  std::vector<gpu::Partition> partitions_;
  std::vector<topk::GpuCaps> partition_caps_;
  std::mutex mutex_;
  std::vector<OwnedEvent> events_;  ///< A join event for each partition, then the fork event.
};

}  // namespace kvferry::detail
