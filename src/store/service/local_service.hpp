#pragma once

#include <map>
#include <memory>

#include "store/index/write_reservation.hpp"
#include "store/schema/store_service.hpp"
#include "store/service/store_core.hpp"

namespace kvferry::detail::store {

/// One client's dealings with a store in this process. It trusts none of its arguments.
class Session final : public Directory {
 public:
  explicit Session(std::shared_ptr<Keeper> keeper);
  ~Session() override;
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  Session(Session&&) = delete;
  Session& operator=(Session&&) = delete;

  [[nodiscard]] const Pool& pool() const override { return keeper_->ledger.pool; }
  [[nodiscard]] std::int64_t page_tokens() const override {
    return index_->catalogue.page_tokens();
  }

  std::int64_t peek(std::span<const CacheSpec> specs, const PageKeys& keys) override;
  Hit lookup(std::span<const CacheSpec> specs, const PageKeys& keys, double ttl) override;
  void release(const Hit& hit) override;
  Grant begin_put(const Selection& selection, const PageKeys& keys) override;
  Grant begin_restore(const Selection& selection, const Hit& hit) override;
  void finish(std::uint64_t ticket, bool moved) override;
  void purge(const std::string& model) override;
  std::uint64_t flush(std::uint64_t pages) override;
  StoreStats stats() override { return keeper_->stats(); }

  /// Whether its client may be writing in the pool.
  [[nodiscard]] bool writing() const;

 private:
  struct Ticket {
    Chain pages;
    std::vector<Write> writes{};
    std::uint64_t restored_bytes = 0;
  };

  [[nodiscard]] Chain find(std::span<const CacheSpec> specs, const PageKeys& keys) const;
  bool claim_page(Lock& lock, Claim& claim, Page& page, std::int64_t position);
  std::uint64_t issue(Ticket ticket);
  void end(const Ticket& ticket, bool moved);

  std::shared_ptr<Keeper> keeper_;
  Index* index_;
  std::map<std::uint64_t, Ticket> tickets_;
  std::uint64_t last_ticket_ = 0;
};

}  // namespace kvferry::detail::store
