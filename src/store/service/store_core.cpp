#include "store/service/store_core.hpp"

#include <limits>
#include <random>
#include <vector>

#include "store/schema/limits.hpp"
#include "store/tier/disk_tier.hpp"

namespace kvferry::detail::store {
namespace {

/// Checks all options first, so that a bad one leaves the folder untouched.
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
    : id(random_id()),
      put_timeout(to_duration(options.put_timeout, "put_timeout")),
      locked_state(options.page_tokens, static_cast<std::uint64_t>(options.host_bytes),
                   tier != nullptr),
      tiering(locked_state, std::move(tier), static_cast<std::uint64_t>(options.disk_bytes)) {
  const Lock held(locked_state.mutex);
  locked_state.stats.host_bytes = locked_state.pool.bytes();
  locked_state.stats.disk_bytes = static_cast<std::uint64_t>(options.disk_bytes);
}

Lock StoreCore::lock() {
  Lock held(locked_state.mutex);
  while (!deadlines_.empty() && deadlines_.begin()->first <= Clock::now()) {
    end_lease(deadlines_.begin()->second);
    ++locked_state.stats.expired_leases;
  }
  return held;
}

StoreStats StoreCore::stats() {
  const Lock held = lock();
  StoreStats stats = locked_state.stats;
  stats.pages = locked_state.index.pages.size();
  stats.host_bytes_in_use = locked_state.index.bytes_in_use();
  stats.leases = leases_.size();
  return stats;
}

std::uint64_t StoreCore::add_lease(HitLease lease) {
  deadlines_.emplace(lease.deadline, ++last_lease_);
  leases_.emplace(last_lease_, std::move(lease));
  return last_lease_;
}

const HitLease* StoreCore::find_lease(std::uint64_t number) const {
  const auto found = leases_.find(number);
  return found == leases_.end() ? nullptr : &found->second;
}

void StoreCore::end_lease(std::uint64_t number) {
  const auto ended = leases_.extract(number);
  if (!ended) return;
  deadlines_.erase({ended.mapped().deadline, number});
  drop_holds(ended.mapped().pages);
}

void StoreCore::end_leases_of(const void* owner) {
  std::vector<std::uint64_t> own;
  for (const auto& [number, lease] : leases_) {
    if (lease.owner == owner) own.push_back(number);
  }
  for (const std::uint64_t number : own) end_lease(number);
}

void StoreCore::drop_holds(const PageChain& chain) {
  locked_state.index.drop_holds(chain);
  if (locked_state.index.save_queue.size() > 0) locked_state.changed.notify_all();
}

}  // namespace kvferry::detail::store
