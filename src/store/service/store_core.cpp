#include "store/service/store_core.hpp"

#include <random>
#include <utility>

#include "store/schema/limits.hpp"
#include "store/tier/disk_tier.hpp"
#include "store/tier/recovery.hpp"

namespace kvferry::detail::store {
namespace {

/// Checks all options first, so that a bad option leaves the folder untouched.
std::unique_ptr<Tier> open_tier(const StoreOptions& options) {
  require_within(options.page_tokens, 1, kMaxPageTokens, "page_tokens");
  require_within(options.host_bytes, static_cast<std::int64_t>(slot_bytes_for(0)), kMaxHostBytes,
                 "host_bytes");
  to_duration(options.put_timeout, "put_timeout");
  if (options.disk_path.empty()) {
    require(options.disk_bytes == 0, "disk_bytes is ", options.disk_bytes,
            ", but there is no disk_path");
    return nullptr;
  }
  require(options.disk_bytes >= 4096, "disk_bytes is ", options.disk_bytes,
          "; expected the disk tier's size, 4096 or more, since there is a disk_path");
  return open_disk_tier(options.disk_path, options.page_tokens);
}

std::uint64_t random_id() {
  std::random_device source;
  return std::uniform_int_distribution<std::uint64_t>(1)(source);
}

}  // namespace

StoreCore::StoreCore(const StoreOptions& options) : StoreCore(options, open_tier(options)) {}

StoreCore::StoreCore(const StoreOptions& options, std::unique_ptr<Tier> tier)
    : id_(random_id()),
      page_tokens_(options.page_tokens),
      put_timeout_(to_duration(options.put_timeout, "put_timeout")),
      pool_(static_cast<std::uint64_t>(options.host_bytes)),
      state_(page_tokens_, pool_.bytes(), tier != nullptr),
      records_(std::move(tier), static_cast<std::uint64_t>(options.disk_bytes)),
      saver_(state_, pool_, records_),
      promoter_(pool_, records_, saver_) {
  StateLock state_lock(state_);
  state_lock.stats().host_bytes = pool_.bytes();
  state_lock.stats().disk_bytes = records_.capacity();
  if (!records_.has_tier()) return;
  recover_index(state_lock, records_);
  saver_.start();
}

StateLock StoreCore::lock() {
  StateLock state_lock(state_);
  leases_.end_expired_leases(state_lock);
  return state_lock;
}

StoreStats StoreCore::stats() {
  StateLock state_lock = lock();
  StoreStats stats = state_lock.stats();
  stats.pages = state_lock.index().pages.size();
  stats.host_bytes_in_use = state_lock.index().bytes_in_use();
  stats.leases = leases_.size(state_lock);
  return stats;
}

}  // namespace kvferry::detail::store
