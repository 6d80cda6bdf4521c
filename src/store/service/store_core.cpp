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

Keeper::Keeper(const StoreOptions& options) : Keeper(options, open_tier(options)) {}

Keeper::Keeper(const StoreOptions& options, std::unique_ptr<Tier> tier)
    : id(random_id()),
      put_timeout(to_duration(options.put_timeout, "put_timeout")),
      ledger(options.page_tokens, static_cast<std::uint64_t>(options.host_bytes), tier != nullptr),
      tiering(ledger, std::move(tier), static_cast<std::uint64_t>(options.disk_bytes)) {
  const Lock held(ledger.mutex);
  ledger.stats.host_bytes = ledger.pool.bytes();
  ledger.stats.disk_bytes = static_cast<std::uint64_t>(options.disk_bytes);
}

Lock Keeper::lock() {
  Lock held(ledger.mutex);
  while (!deadlines_.empty() && deadlines_.begin()->first <= Clock::now()) {
    end_lease(deadlines_.begin()->second);
    ++ledger.stats.expired_leases;
  }
  return held;
}

StoreStats Keeper::stats() {
  const Lock held = lock();
  StoreStats stats = ledger.stats;
  stats.pages = ledger.index.pages.size();
  stats.host_bytes_in_use = ledger.index.bytes_in_use();
  stats.leases = leases_.size();
  return stats;
}

std::uint64_t Keeper::add_lease(Lease lease) {
  deadlines_.emplace(lease.deadline, ++last_lease_);
  leases_.emplace(last_lease_, std::move(lease));
  return last_lease_;
}

const Lease* Keeper::find_lease(std::uint64_t number) const {
  const auto found = leases_.find(number);
  return found == leases_.end() ? nullptr : &found->second;
}

void Keeper::end_lease(std::uint64_t number) {
  const auto ended = leases_.extract(number);
  if (!ended) return;
  deadlines_.erase({ended.mapped().deadline, number});
  let_go(ended.mapped().pages);
}

void Keeper::end_leases_of(const void* owner) {
  std::vector<std::uint64_t> own;
  for (const auto& [number, lease] : leases_) {
    if (lease.owner == owner) own.push_back(number);
  }
  for (const std::uint64_t number : own) end_lease(number);
}

void Keeper::let_go(const Chain& chain) {
  ledger.index.let_go(chain);
  if (ledger.index.to_save.size() > 0) ledger.changed.notify_all();
}

}  // namespace kvferry::detail::store
