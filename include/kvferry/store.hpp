// The store: offloads caches to host memory, disk and a cluster, and restores them.
// See docs/store.md.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kvferry/cache.hpp"
#include "kvferry/copy.hpp"
#include "kvferry/export.hpp"
#include "kvferry/handle.hpp"
#include "kvferry/keys.hpp"

namespace kvferry {

namespace detail::store {
class ObjectStore;
}

struct StoreOptions {
  std::int64_t page_tokens = 256;
  std::int64_t host_bytes = 0;  ///< The size of the pool. Required.
  std::string disk_path{};      ///< A folder for the disk tier, or empty for no disk tier.
  std::int64_t disk_bytes = 0;  ///< The disk tier's capacity. Required with `disk_path`.
  /// If a put has not ended after this long, other puts may write its cells.
  Seconds put_timeout{60};
  std::shared_ptr<detail::store::ObjectStore> cluster{};  ///< Set by `kvferry serve --cluster`.
};

/// How one process uses a store.
struct ClientOptions {
  CopyPolicy policy{};
  /// Starts pinning the pool at once, through this GPU. Otherwise pinning starts with the first put
  /// or restore of a span on a GPU.
  std::optional<int> gpu{};
  Seconds timeout{60};  ///< How long to wait for each reply from a server.
  /// Whether puts pack bf16 into 12 bits a value, with no loss. By default those from a GPU do,
  /// unless `policy` asks for DMA. Every client can restore packed pages.
  std::optional<bool> pack{};
};

/// The result of a lookup: a leased prefix. It is plain data, valid in every client of the store.
struct Hit {
  std::int64_t tokens = 0;          ///< The prefix's length; 0 for a miss.
  std::uint64_t store = 0;          ///< Identifies the store.
  std::uint64_t lease = 0;          ///< Identifies the lease; 0 for a miss.
  std::int64_t disk_tokens = 0;     ///< The tokens in pages that the lookup read from disk.
  std::int64_t cluster_tokens = 0;  ///< The tokens in other pages that it read from the cluster.
};

/// What a store holds of one model. A page counts in each tier that has any of its cells.
struct ModelUsage {
  std::string model{};
  std::uint64_t host_pages = 0;
  std::uint64_t host_bytes = 0;
  std::uint64_t disk_pages = 0;
  std::uint64_t disk_bytes = 0;
};

/// The tiers of this host that have any cells of a page.
struct PageTiers {
  bool host = false;
  bool disk = false;

  bool operator==(const PageTiers&) const = default;
};

/// A page was stored in a tier, or removed from one.
struct PageEvent {
  std::uint64_t sequence = 0;  ///< Counts up by one, over all models.
  std::string model{};
  std::string key{};
  std::int64_t position = 0;
  PageTiers before{};
  PageTiers after{};
};

struct PageEvents {
  std::vector<PageEvent> events{};
  std::uint64_t last = 0;  ///< Pass it to the next call.
  std::uint64_t lost = 0;  ///< How many events before these the store had already forgotten.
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
  std::uint64_t has_cluster = 0;
  std::uint64_t cluster_up = 0;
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
  std::uint64_t unsaved_pages = 0;
  std::uint64_t late_lookups = 0;
  std::uint64_t cluster_hit_tokens = 0;
  std::uint64_t cluster_sent_bytes = 0;
  std::uint64_t cluster_received_bytes = 0;
  std::uint64_t cluster_errors = 0;
  std::uint64_t unshared_pages = 0;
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
  /// The models that have any page on this host, by name.
  [[nodiscard]] std::vector<ModelUsage> usage() const;
  /// The next events after the sequence number `after`, in order. With no number there are none,
  /// and `last` marks the present. A store records events from the first such call on.
  PageEvents events(std::optional<std::uint64_t> after = {});

  /// Stores the span's cells that the store lacks, as far as there is room. Nothing is read before
  /// the work now on `stream` has finished.
  Handle put(const Span& span, const PageKeys& keys, Stream stream = {});

  /// The number of tokens that this host has, in memory or on disk. Has no side effect.
  [[nodiscard]] std::int64_t peek(std::span<const CacheSpec> specs, const PageKeys& keys) const;
  /// Leases the longest prefix that has every cell of all `specs`, until `release` or for `ttl`.
  /// Returns once that prefix is in host memory, or after `timeout` with as much of it as is. The
  /// default is half of the client's `timeout`.
  Hit lookup(std::span<const CacheSpec> specs, const PageKeys& keys, Seconds ttl = Seconds(60),
             std::optional<Seconds> timeout = {});
  Hit lookup(const CacheSpec& spec, const PageKeys& keys, Seconds ttl = Seconds(60),
             std::optional<Seconds> timeout = {}) {
    return lookup({&spec, 1}, keys, ttl, timeout);
  }
  /// Ends the hit's lease, unless it has ended already. Restores in progress continue.
  void release(const Hit& hit);

  /// Fills `span` from a hit, layer by layer. Nothing is written before the work now on `stream`
  /// has finished.
  Handle restore(const Hit& hit, const Span& span, Stream stream = {});

  /// Removes all pages of `model`, from the disk and the cluster too. Existing hits stay valid,
  /// and puts and restores in progress continue. Returns false if the cluster is unreachable, or a
  /// tier has not finished within half of the client's `timeout`; the store then goes on by itself.
  bool purge(const std::string& model);
  /// Waits until the pages of finished puts are on disk and in the cluster, or have failed to get
  /// there.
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
