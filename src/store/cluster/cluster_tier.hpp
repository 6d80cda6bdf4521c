// The tier that hosts share: an ObjectStore, with checksums and a watch on its health.
#pragma once

#include <condition_variable>
#include <future>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>

#include "store/cluster/cluster_health.hpp"
#include "store/cluster/object_store.hpp"
#include "store/schema/host_pool.hpp"

namespace kvferry::detail::store {

/// Each object's data must be followed by `kTrailerBytes` that the tier may write.
class ClusterTier final : public Tier {
 public:
  /// Waits a few seconds for a first answer. A thread goes on joining and probing after that.
  ClusterTier(std::shared_ptr<ObjectStore> objects, const HostPool& pool);

  [[nodiscard]] const ClusterHealth& health() const { return health_; }

  /// Sets each status to `ok`, `missing`, `unreachable` or `not_tried`.
  void find(std::span<TierObject> objects, Time deadline, Asker asker = Asker::foreground);
  void read(std::span<TierObject> objects, Time deadline) override;
  /// Replaces the objects that a read has found damaged, and keeps any other that exists.
  void write(std::span<TierObject> objects, Time deadline) override;
  bool erase(const std::string& prefix) { return objects_->erase(prefix); }
  [[nodiscard]] bool is_known_damaged(const std::string& name) const;

 private:
  void watch(const std::stop_token& stop, std::span<std::byte> pool);
  void put(std::span<TierObject> objects, bool replace);

  std::shared_ptr<ObjectStore> objects_;
  ClusterHealth health_;
  mutable std::mutex mutex_;  ///< Guards `damaged_`.
  std::set<std::string> damaged_;
  std::promise<void> first_probe_;
  std::jthread watcher_;
};

}  // namespace kvferry::detail::store
