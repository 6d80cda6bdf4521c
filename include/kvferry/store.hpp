// The store: offloads caches to host memory and disk, and restores them. See docs/store.md.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "kvferry/cache.hpp"
#include "kvferry/copy.hpp"
#include "kvferry/export.hpp"
#include "kvferry/handle.hpp"
#include "kvferry/keys.hpp"

namespace kvferry {

struct StoreOptions {
  std::int64_t page_tokens = 256;
  std::int64_t host_bytes = 0;  ///< The size of the pool. Required.
  std::string disk_path{};      ///< A folder for the disk tier, or empty for no disk tier.
  std::int64_t disk_bytes = 0;  ///< The disk tier's capacity. Required with `disk_path`.
  /// If a put has not ended after this long, other puts may write its cells.
  Seconds put_timeout{60};
};

/// How one process uses a store.
struct ClientOptions {
  CopyPolicy policy{};
  /// Starts pinning the pool at once, through this GPU. Otherwise pinning starts with the first put
  /// or restore of a span on a GPU.
  std::optional<int> gpu{};
  Seconds timeout{60};  ///< How long to wait for each reply from a server.
};

/// The result of a lookup: a leased prefix. It is plain data, valid in every client of the store.
struct Hit {
  std::int64_t tokens = 0;       ///< The prefix's length; 0 for a miss.
  std::uint64_t store = 0;       ///< Identifies the store.
  std::uint64_t lease = 0;       ///< Identifies the lease; 0 for a miss.
  std::int64_t disk_tokens = 0;  ///< The tokens in pages that the lookup read from disk.
};

/// Gauges and counters. docs/store.md explains each field.
struct StoreStats {
  std::uint64_t pages = 0;
  std::uint64_t host_bytes = 0;
  std::uint64_t host_bytes_in_use = 0;
  std::uint64_t pinned_bytes = 0;
  std::uint64_t disk_bytes = 0;
  std::uint64_t disk_bytes_in_use = 0;
  std::uint64_t clients = 0;
  std::uint64_t leases = 0;
  std::uint64_t moves = 0;
  // The rest are counters, which only grow.
  std::uint64_t lookups = 0;
  std::uint64_t lookup_tokens = 0;
  std::uint64_t hit_tokens = 0;
  std::uint64_t put_bytes = 0;
  std::uint64_t restored_bytes = 0;
  std::uint64_t demoted_bytes = 0;
  std::uint64_t promoted_bytes = 0;
  std::uint64_t evicted_pages = 0;
  std::uint64_t dropped_pages = 0;
  std::uint64_t expired_leases = 0;
  std::uint64_t abandoned_puts = 0;
  std::uint64_t corrupt_parts = 0;
  std::uint64_t disk_errors = 0;
};

/// Pages of caches in host memory, which any parallel layout can restore. Thread-safe.
class KVFERRY_API Store {
 public:
  /// Creates a store that only this process uses.
  explicit Store(const StoreOptions& options, const ClientOptions& client = {});
  /// Connects to the StoreServer at `address`.
  static Store connect(const std::string& address, const ClientOptions& client = {});
  ~Store();
  Store(const Store&) = delete;
  Store& operator=(const Store&) = delete;
  Store(Store&& other) noexcept;
  Store& operator=(Store&& other) noexcept;

  [[nodiscard]] std::int64_t page_tokens() const;
  [[nodiscard]] StoreStats stats() const;

  /// Stores the span's cells that the store lacks, as far as there is room. Nothing is read before
  /// the work now on `stream` has finished.
  Handle put(const Span& span, const PageKeys& keys, Stream stream = {});

  /// The number of tokens that a lookup would find if no disk read failed. Has no side effect.
  [[nodiscard]] std::int64_t peek(std::span<const CacheSpec> specs, const PageKeys& keys) const;
  /// Leases the longest prefix that has every cell of all `specs`, until `release` or for `ttl`.
  /// Returns once that prefix is in host memory.
  Hit lookup(std::span<const CacheSpec> specs, const PageKeys& keys, Seconds ttl = Seconds(60));
  Hit lookup(const CacheSpec& spec, const PageKeys& keys, Seconds ttl = Seconds(60)) {
    return lookup({&spec, 1}, keys, ttl);
  }
  /// Ends the hit's lease, unless it has ended already. Restores in progress continue.
  void release(const Hit& hit);

  /// Fills `span` from a hit, layer by layer. Nothing is written before the work now on `stream`
  /// has finished.
  Handle restore(const Hit& hit, const Span& span, Stream stream = {});

  /// Removes all pages of `model`, from the disk too. Existing hits stay valid, and puts and
  /// restores in progress continue.
  void purge(const std::string& model);
  /// Waits until the pages of finished puts are on disk, or have failed to get there.
  void flush();
  /// Cancels the puts and restores that have not begun, and returns once none touches a cache.
  void close() noexcept;

 private:
  class Impl;
  explicit Store(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

/// Serves one store to this user's processes on this host. `address` is the path of a Unix socket.
/// The server runs on threads of its own, and needs no GPU.
class KVFERRY_API StoreServer {
 public:
  StoreServer(const std::string& address, const StoreOptions& options);
  /// Disconnects the clients, flushes, and removes the socket.
  ~StoreServer();
  StoreServer(const StoreServer&) = delete;
  StoreServer& operator=(const StoreServer&) = delete;
  StoreServer(StoreServer&&) = delete;
  StoreServer& operator=(StoreServer&&) = delete;

  [[nodiscard]] StoreStats stats() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace kvferry
