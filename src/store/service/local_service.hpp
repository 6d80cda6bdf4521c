#pragma once

#include <map>
#include <memory>

#include "store/index/write_reservation.hpp"
#include "store/schema/store_service.hpp"
#include "store/service/store_core.hpp"

namespace kvferry::detail::store {

/// One client's dealings with a store in this process. It trusts none of its arguments.
class LocalService final : public StoreService {
 public:
  explicit LocalService(std::shared_ptr<StoreCore> core);
  ~LocalService() override;
  LocalService(const LocalService&) = delete;
  LocalService& operator=(const LocalService&) = delete;
  LocalService(LocalService&&) = delete;
  LocalService& operator=(LocalService&&) = delete;

  [[nodiscard]] const HostPool& pool() const override { return core_->locked_state.pool; }
  [[nodiscard]] std::int64_t page_tokens() const override { return index_->interner.page_tokens(); }

  std::int64_t peek(std::span<const CacheSpec> specs, const PageKeys& keys) override;
  Hit lookup(std::span<const CacheSpec> specs, const PageKeys& keys, double ttl) override;
  void release(const Hit& hit) override;
  PoolGrant begin_put(const SpanSelection& selection, const PageKeys& keys) override;
  PoolGrant begin_restore(const SpanSelection& selection, const Hit& hit) override;
  void finish(std::uint64_t ticket, bool copied) override;
  void purge(const std::string& model) override;
  std::uint64_t flush(std::uint64_t pages) override;
  StoreStats stats() override { return core_->stats(); }

  /// Whether its client may be writing in the pool.
  [[nodiscard]] bool writing() const;

 private:
  struct OpenGrant {
    PageChain pages;
    std::vector<ReservedWrite> writes{};
    std::uint64_t restored_bytes = 0;
  };

  [[nodiscard]] PageChain find(std::span<const CacheSpec> specs, const PageKeys& keys) const;
  bool reserve_page(Lock& lock, WriteReservation& reservation, Page& page, std::int64_t position);
  std::uint64_t issue(OpenGrant ticket);
  void end(const OpenGrant& ticket, bool copied);

  std::shared_ptr<StoreCore> core_;
  PageIndex* index_;
  std::map<std::uint64_t, OpenGrant> open_grants_;
  std::uint64_t last_ticket_ = 0;
};

}  // namespace kvferry::detail::store
