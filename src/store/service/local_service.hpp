// The store's side of every call: lookups, and the beginning and end of puts and restores.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "store/index/write_reservation.hpp"
#include "store/schema/store_service.hpp"
#include "store/service/store_core.hpp"

namespace kvferry::detail::store {

/// Serves one client from a StoreCore in this process. A `Store` of its own process calls it
/// directly, and a server has one for each remote client, so it validates all arguments.
class LocalService final : public StoreService {
 public:
  explicit LocalService(std::shared_ptr<StoreCore> core);
  /// Abandons the client's open grants, and ends its leases.
  ~LocalService() override;
  LocalService(const LocalService&) = delete;
  LocalService& operator=(const LocalService&) = delete;
  LocalService(LocalService&&) = delete;
  LocalService& operator=(LocalService&&) = delete;

  [[nodiscard]] const HostPool& pool() const override { return core_->pool(); }
  [[nodiscard]] std::int64_t page_tokens() const override { return core_->page_tokens(); }

  std::int64_t peek(std::span<const CacheSpec> specs, const PageKeys& keys) override;
  Hit lookup(std::span<const CacheSpec> specs, const PageKeys& keys, double ttl,
             double timeout) override;
  void release(const Hit& hit) override;
  PoolGrant begin_put(const SpanSelection& selection, const PageKeys& keys) override;
  PoolGrant begin_restore(const SpanSelection& selection, const Hit& hit) override;
  void finish(std::uint64_t ticket, const CopyOutcome& outcome) override;
  void purge(const std::string& model) override;
  PurgeProgress await_purges() override;
  std::uint64_t flush(std::uint64_t mark) override;
  StoreStats stats() override { return core_->stats(); }
  std::vector<ModelUsage> usage() override;
  PageEvents events(std::uint64_t after) override;

  /// Whether the client has an open put, and so may be writing to the pool.
  [[nodiscard]] bool writing() const;

 private:
  /// What the store remembers of a PoolGrant until the client finishes it.
  struct OpenGrant {
    PageChain pages;                      ///< The grant has one hold on each.
    std::vector<ReservedWrite> writes{};  ///< For a put.
    std::uint64_t restored_bytes = 0;     ///< For a restore.
  };

  [[nodiscard]] PageChain find_pages(StateLock& lock, std::span<const CacheSpec> specs,
                                     const PageKeys& keys) const;
  /// Returns the grant's ticket.
  std::uint64_t open_grant(StateLock& lock, OpenGrant grant);
  static void close_grant(StateLock& lock, const OpenGrant& grant, const CopyOutcome& outcome);

  std::shared_ptr<StoreCore> core_;
  std::map<std::uint64_t, OpenGrant> open_grants_;  ///< By ticket. Guarded by the store's lock.
  std::uint64_t last_ticket_ = 0;
};

}  // namespace kvferry::detail::store
