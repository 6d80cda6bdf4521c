#include "store/service/store_core.hpp"

#include <random>
#include <utility>

#include "store/disk/disk_tier.hpp"
#include "store/disk/recovery.hpp"
#include "store/schema/checks.hpp"

namespace kvferry::detail::store {
namespace {

/// Checks all options first, so that a bad option leaves the folder untouched.
std::unique_ptr<LocalTier> open_tier(const StoreOptions& options) {
  require_valid_options(options);
  if (options.disk_path.empty()) return nullptr;
  return open_disk_tier(options.disk_path, options.page_tokens);
}

std::uint64_t random_id() {
  std::random_device source;
  return std::uniform_int_distribution<std::uint64_t>(1)(source);
}

}  // namespace

DiskSide::DiskSide(LockedState& state, const HostPool& pool, std::unique_ptr<LocalTier> tier,
                   std::uint64_t capacity)
    : records(std::move(tier), capacity) {
  StateLock lock(state);
  lock.stats().disk_bytes = capacity;
  recover_index(lock, records);
  saver.emplace(state, pool, records);
}

StoreCore::StoreCore(const StoreOptions& options) : StoreCore(options, open_tier(options)) {}

StoreCore::StoreCore(const StoreOptions& options, std::unique_ptr<LocalTier> disk)
    : id_(random_id()),
      page_tokens_(options.page_tokens),
      put_timeout_(to_duration(options.put_timeout, "put_timeout")),
      pool_(static_cast<std::uint64_t>(options.host_bytes)),
      state_({.page_tokens = page_tokens_,
              .pool_bytes = pool_.bytes(),
              .has_disk = disk != nullptr,
              .has_cluster = options.cluster != nullptr}),
      disk_(disk ? std::make_unique<DiskSide>(state_, pool_, std::move(disk), options.disk_bytes)
                 : nullptr),
      cluster_(options.cluster ? std::make_unique<ClusterSide>(state_, pool_, options.cluster)
                               : nullptr),
      promoter_(state_, pool_, disk_ ? &disk_->records.tier() : nullptr,
                cluster_ ? &cluster_->tier : nullptr) {}

StateLock StoreCore::lock() {
  StateLock state_lock(state_);
  leases_.end_expired_leases(state_lock);
  return state_lock;
}

StoreStats StoreCore::stats() {
  StateLock state_lock = lock();
  StoreStats stats = state_lock.stats();
  stats.host_bytes = pool_.bytes();
  stats.has_cluster = cluster_ ? 1 : 0;
  stats.cluster_up = cluster_ && cluster_->tier.health().is_prompt() ? 1 : 0;
  stats.pages = state_lock.index().pages.size();
  stats.host_bytes_in_use = state_lock.index().bytes_in_use();
  stats.leases = leases_.size(state_lock);
  return stats;
}

}  // namespace kvferry::detail::store
