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
  std::int64_t host_bytes = 0;  ///< Required.
  std::string disk_path{};      ///< A folder for the disk tier. Empty: there is none.
  std::int64_t disk_bytes = 0;  ///< Required with `disk_path`.
  /// After this long, others may write the cells of a put that has not ended.
  Seconds put_timeout{60};
};

/// How one process uses a store.
struct ClientOptions {
  CopyPolicy policy{};
  /// Pins the pool through this GPU from the start. Otherwise the first span on a GPU starts that.
  std::optional<int> gpu{};
  Seconds timeout{60};  ///< For each answer of a server.
};

/// A leased prefix. It is plain data, and valid in every client of the store.
struct Hit {
  std::int64_t tokens = 0;
  std::uint64_t store = 0;
  std::uint64_t lease = 0;
  std::int64_t disk_tokens = 0;  ///< Those in pages that the lookup had to read from disk.
};

/// docs/store.md explains each.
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
  // These only grow.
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
  /// A store of this process alone.
  explicit Store(const StoreOptions& options, const ClientOptions& client = {});
  /// A client of the StoreServer at `address`.
  static Store connect(const std::string& address, const ClientOptions& client = {});
  ~Store();
  Store(const Store&) = delete;
  Store& operator=(const Store&) = delete;
  Store(Store&& other) noexcept;
  Store& operator=(Store&& other) noexcept;

  [[nodiscard]] std::int64_t page_tokens() const;
  [[nodiscard]] StoreStats stats() const;

  /// Stores those of the span's cells that are not there yet, as far as there is room. Nothing is
  /// read before the work now on `stream` has finished.
  Handle put(const Span& span, const PageKeys& keys, Stream stream = {});

  /// The tokens that a lookup would find, unless the disk fails it. It has no side effect.
  [[nodiscard]] std::int64_t peek(std::span<const CacheSpec> specs, const PageKeys& keys) const;
  /// Leases the longest prefix that has every cell of all `specs`, until `release` or for `ttl`.
  /// It returns once that prefix is in host memory.
  Hit lookup(std::span<const CacheSpec> specs, const PageKeys& keys, Seconds ttl = Seconds(60));
  Hit lookup(const CacheSpec& spec, const PageKeys& keys, Seconds ttl = Seconds(60)) {
    return lookup({&spec, 1}, keys, ttl);
  }
  /// Restores under way go on. Does nothing if the lease has ended already.
  void release(const Hit& hit);

  /// Fills `span` from a hit, layer by layer. Nothing is written before the work now on `stream`
  /// has finished.
  Handle restore(const Hit& hit, const Span& span, Stream stream = {});

  /// Removes all pages of `model`, from the disk too. Hits and moves under way go on.
  void purge(const std::string& model);
  /// Waits until the pages of finished puts are on disk, or have failed to get there.
  void flush();
  /// Cancels what has not begun, and returns once nothing touches a cache.
  void close() noexcept;

 private:
  class Impl;
  explicit Store(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

/// One store for this user's processes on this host, at the path of a Unix socket. It has threads
/// of its own, and needs no GPU.
class KVFERRY_API StoreServer {
 public:
  StoreServer(const std::string& address, const StoreOptions& options);
  /// Drops its clients, flushes, and removes the socket.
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
