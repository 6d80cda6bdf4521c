// Transfers between processes: the Agent, and the options of its calls.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kvferry/cache.hpp"
#include "kvferry/device.hpp"
#include "kvferry/export.hpp"
#include "kvferry/handle.hpp"

namespace kvferry {

enum class Path : std::uint8_t {
  automatic,  ///< Direct from a source whose GPU memory can be mapped, otherwise staged.
  direct,     ///< A receive fails where it cannot be direct.
  staged,     ///< Always staged, and no peer may map this agent's caches.
};

enum class LogLevel : std::uint8_t { info, warning, error };

struct AgentOptions {
  /// "host" or "host:port". Any address other than loopback needs `secret`.
  std::string listen = "127.0.0.1";
  /// Must be equal on both sides, which prove it to each other by TLS. Without a secret, the agent
  /// admits only its own user.
  std::string secret{};
  Path path = Path::automatic;
  /// The lanes for staged chunks. "auto": shared memory within a host, else RDMA through UCX, else
  /// TCP. "ucx" or "nixl": that lane is tried first. "tcp": only TCP, which is encrypted.
  std::string transport = "auto";
  /// The size of each staging arena, which is allocated on first use. 0 selects the default for the
  /// arena's kind of memory.
  std::uint64_t arena_bytes = 0;
  /// How long a transfer may wait for its peer without progress.
  Seconds timeout{30};
  /// The libucp to load for RDMA. Empty: the one under the build's UCX_ROOT, or else the system's.
  std::string ucx_library{};
  /// The libnixl_capi to load. Empty: the one that was found at build time, or else the system's.
  std::string nixl_library{};
  /// Compares checksums of the cells on both sides of each transfer that this agent takes part in.
  bool checksum = false;
  /// Called with one line for each peer that comes or goes, and for each transfer that fails. The
  /// callback runs on the agent's thread, so it must be brief, and must not wait for the agent or
  /// close it.
  std::function<void(LogLevel, std::string_view)> log{};
  /// "host" or "host:port" for `Agent::address`, if peers reach the agent elsewhere than at
  /// `listen`.
  std::string advertise{};
  /// Whether bf16 is packed into 12 bits a value, with no loss, on the lanes between hosts. It is
  /// packed only if both agents want that. By default, an agent does for a cache on a GPU.
  std::optional<bool> pack{};
};

struct SendOptions {
  Seconds ttl{300};    ///< The send ends after this long, even if nobody has read it.
  Stream stream{};     ///< Nothing is read before the work now on this stream has finished.
  bool ready = true;   ///< If false, a cell is read only after a `Handle::ready` that names it.
  std::string meta{};  ///< Up to 64 KiB for the receivers' `Handle::meta`.
  /// If `max_ttl` exceeds `ttl`, each `renew` restarts `ttl`, up to `max_ttl` after the send.
  Seconds max_ttl{0};
};

struct ReceiveOptions {
  int receivers = 1;  ///< How many ranks name these sources for this key, this one included.
  Stream stream{};    ///< Nothing is written before the work now on this stream has finished.
  /// How long to wait for the sends, if longer than the agent's timeout. A source that is silent
  /// for that timeout still fails the receive.
  Seconds wait_for_send{0};
  /// Whether this receive may be staged although the agent's path is `Path::direct`.
  bool may_stage = false;
};

/// The resources that an agent holds at one moment.
struct AgentStats {
  std::uint64_t arena_bytes = 0;  ///< The total size of the agent's arenas.
  std::uint64_t arena_bytes_in_use = 0;
  std::uint64_t connections = 0;
  std::uint64_t open_transfers = 0;
};

/// One rank's endpoint for transfers. Each agent has a thread of its own. Thread-safe.
class KVFERRY_API Agent {
 public:
  explicit Agent(const AgentOptions& options = {});
  ~Agent();
  Agent(const Agent&) = delete;
  Agent& operator=(const Agent&) = delete;
  Agent(Agent&&) = delete;
  Agent& operator=(Agent&&) = delete;

  /// The "host:port" that receivers list in `sources`.
  [[nodiscard]] const std::string& address() const;
  [[nodiscard]] AgentStats stats() const;
  /// The agent's counters, histograms and gauges, in Prometheus's text format.
  [[nodiscard]] std::string metrics() const;

  /// Offers `span` under a single-use key. The span's blocks must not change until the handle is
  /// done.
  Handle send(const std::string& key, const Span& span, const SendOptions& options = {});
  /// Fills `span` from what `sources` send under `key`. The sends may come before or after this
  /// call.
  Handle receive(const std::string& key, const Span& span, const std::vector<std::string>& sources,
                 const ReceiveOptions& options = {});
  /// Tells `sources` that this agent, one of `receivers`, is done with `key` and will not read it.
  void decline(const std::string& key, const std::vector<std::string>& sources, int receivers = 1);
  /// Tells `sources` that a receiver still wants `key`. The sources do not reply.
  void renew(const std::string& key, const std::vector<std::string>& sources);
  /// Cancels this agent's send of `key`, unless a receiver has asked for it or renewed it.
  void recall(const std::string& key);

  /// Refuses new sends and receives from now on, and waits up to `timeout` for the open ones.
  /// Returns whether all of them have ended.
  bool drain(Seconds timeout);
  /// Cancels all open transfers, and returns once nothing touches a cache or an arena.
  void close() noexcept;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace kvferry
