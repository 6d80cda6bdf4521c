// The interface between a client and a store. Only metadata passes through it: a client copies the
// bytes of pages itself, through its own mapping of the pool.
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

/// For `StoreService::events`: start at the present.
constexpr std::uint64_t kLatestEvent = ~std::uint64_t{0};

/// A span without its memory: the cache's spec, narrowed to the span's planes and layers.
struct SpanSelection {
  CacheSpec spec;
  Range tokens;
  bool pack = false;  ///< For a put: its whole pages get packed parts, where the plane has such.
};

/// One part in each of some consecutive pages, all of the same shape, and the cells to copy.
struct PartExtent {
  std::uint32_t plane = 0;  ///< An index into the selection's planes.
  CellRect stored;          ///< The cells that each part holds.
  CellRect copied;          ///< The subset of `stored` to copy.
  std::int64_t first_page = 0;
  std::vector<std::uint32_t> slots{};  ///< For each page, the first slot of its part.
  /// If empty, all of the selection's rows are copied. Otherwise the extent has one page, and only
  /// these rows of that page are copied.
  std::vector<Range> rows{};
  bool packed = false;
};

/// Pool memory that a client may write (in a put) or read (in a restore) until it calls `finish`.
struct PoolGrant {
  std::uint64_t ticket = 0;  ///< Identifies the grant in `finish`. Never 0.
  std::vector<PartExtent> extents{};
  std::uint64_t dropped_pages = 0;  ///< How many of a put's last pages found no room.
};

/// How a grant's copy has ended.
struct CopyOutcome {
  bool copied = false;  ///< The whole copy has run.
  /// The first slots of the packed parts that a put's cells did not fit in. They stay unwritten.
  std::vector<std::uint32_t> overflowed{};
};

enum class PurgeProgress : std::uint8_t { running, done, cluster_unreachable };

/// One client's access to a store: a LocalService, or a RemoteService behind a server's socket.
/// Methods without a comment act like those of `Store`. Thread-safe. Destroying the service ends
/// the client's leases and grants.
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
  virtual Hit lookup(std::span<const CacheSpec> specs, const PageKeys& keys, double ttl,
                     double timeout) = 0;
  virtual void release(const Hit& hit) = 0;
  /// Reserves the selected cells that no other put has written or is writing.
  virtual PoolGrant begin_put(const SpanSelection& selection, const PageKeys& keys) = 0;
  /// Finds the selected cells in the hit's pages, and holds those pages.
  virtual PoolGrant begin_restore(const SpanSelection& selection, const Hit& hit) = 0;
  /// Ends a grant. Call only when no copy touches its memory any more.
  virtual void finish(std::uint64_t ticket, const CopyOutcome& outcome) = 0;
  /// Like `finish`, but may return before the store has seen the call. It still throws if the grant
  /// was lost before now.
  virtual void finish_async(std::uint64_t ticket, const CopyOutcome& outcome) {
    finish(ticket, outcome);
  }
  /// Takes the model out of the index, and leaves the tiers to their threads.
  virtual void purge(const std::string& model) = 0;
  /// Waits for those for only a short time.
  virtual PurgeProgress await_purges() = 0;
  /// Waits for the tiers for only a short time, so that no call times out. Pass 0 first, and then
  /// each result, until one is 0.
  virtual std::uint64_t flush(std::uint64_t mark) = 0;
  virtual StoreStats stats() = 0;
  virtual std::vector<ModelUsage> usage() = 0;
  virtual PageEvents events(std::uint64_t after) = 0;
};

}  // namespace kvferry::detail::store
