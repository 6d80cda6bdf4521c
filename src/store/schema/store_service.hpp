// All that a client asks of a store. No byte of a page passes through it.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "kvferry/store.hpp"
#include "store/schema/cells.hpp"
#include "store/schema/host_pool.hpp"

namespace kvferry::detail::store {

/// A span without its memory: its cache's spec, narrowed to its planes and layers.
struct SpanSelection {
  CacheSpec spec;
  Range tokens;
};

/// Parts of one shape in consecutive pages, and which of their cells move.
struct PartExtent {
  std::uint32_t plane = 0;  ///< Of the selection.
  CellRect stored;
  CellRect copied;
  std::int64_t first_page = 0;
  std::vector<std::uint32_t> slots{};
  /// Empty: all of the selection's rows. Otherwise there is one page, and just these of its rows.
  std::vector<Range> rows{};
};

/// Memory that is the client's to read or write until it finishes the ticket.
struct PoolGrant {
  std::uint64_t ticket = 0;
  std::vector<PartExtent> extents{};
  std::uint64_t dropped_pages = 0;  ///< Of a put, for lack of room.
};

/// Thread-safe. When it is destroyed, its leases and tickets end.
class StoreService {
 public:
  StoreService() = default;
  virtual ~StoreService() = default;
  StoreService(const StoreService&) = delete;
  StoreService& operator=(const StoreService&) = delete;
  StoreService(StoreService&&) = delete;
  StoreService& operator=(StoreService&&) = delete;

  [[nodiscard]] virtual const HostPool& pool() const = 0;
  [[nodiscard]] virtual std::int64_t page_tokens() const = 0;

  virtual std::int64_t peek(std::span<const CacheSpec> specs, const PageKeys& keys) = 0;
  virtual Hit lookup(std::span<const CacheSpec> specs, const PageKeys& keys, double ttl) = 0;
  virtual void release(const Hit& hit) = 0;
  virtual PoolGrant begin_put(const SpanSelection& selection, const PageKeys& keys) = 0;
  virtual PoolGrant begin_restore(const SpanSelection& selection, const Hit& hit) = 0;
  /// Only once nothing touches the grant's memory. `copied`: all of it was copied.
  virtual void finish(std::uint64_t ticket, bool copied) = 0;
  /// The same, but other clients may see it late. It still throws unless the grant lasted till now.
  virtual void finish_async(std::uint64_t ticket, bool copied) { finish(ticket, copied); }
  virtual void purge(const std::string& model) = 0;
  /// Saves up to `pages` that wait for the tier, for a moment. Returns how many of them are left.
  virtual std::uint64_t flush(std::uint64_t pages) = 0;
  virtual StoreStats stats() = 0;
};

}  // namespace kvferry::detail::store
