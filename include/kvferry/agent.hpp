#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "kvferry/cache.hpp"
#include "kvferry/device.hpp"
#include "kvferry/export.hpp"
#include "kvferry/handle.hpp"

namespace kvferry {

enum class Path : std::uint8_t {
  automatic,  ///< Direct from a source on the same GPU, otherwise staged.
  direct,     ///< A receive fails where it cannot be direct.
  staged,     ///< Always staged, and no peer may map this agent's caches.
};

struct AgentOptions {
  /// "host" or "host:port". Any address but loopback needs `secret`.
  std::string listen = "127.0.0.1";
  /// Must be equal on both sides. It keeps out mistakes, not attackers.
  std::string secret{};
  Path path = Path::automatic;
  /// "ucx" lets UCX choose among all that it has; "tcp" holds it to TCP.
  std::string transport = "ucx";
  /// The size of each staging arena, made on first use. 0: the default for its kind of memory.
  std::uint64_t arena_bytes = 0;
  /// How long a transfer may wait for its peer without progress.
  Seconds timeout{30};
  /// The libucp to load. Empty: the one that kvferry was built against, or else the system's.
  std::string ucx_library{};
};

struct SendOptions {
  Seconds ttl{300};  ///< The send ends after this long, read or not.
  Stream stream{};   ///< Nothing is read before the work now on this stream has finished.
};

struct ReceiveOptions {
  int receivers = 1;  ///< How many ranks name these sources for this key, this one included.
  Stream stream{};    ///< Nothing is written before the work now on this stream has finished.
};

/// What an agent holds at this moment.
struct AgentStats {
  std::uint64_t arena_bytes = 0;
  std::uint64_t arena_bytes_in_use = 0;
  std::uint64_t connections = 0;
};

/// One rank's end of transfers, with a thread of its own. Thread-safe.
class KVFERRY_API Agent {
 public:
  explicit Agent(const AgentOptions& options = {});
  ~Agent();
  Agent(const Agent&) = delete;
  Agent& operator=(const Agent&) = delete;
  Agent(Agent&&) = delete;
  Agent& operator=(Agent&&) = delete;

  /// What receivers name as a source.
  [[nodiscard]] const std::string& address() const;
  [[nodiscard]] AgentStats stats() const;

  /// Offers `span` under a key that is used once. Its blocks must not change until it is done.
  Handle send(const std::string& key, const Span& span, const SendOptions& options = {});
  /// Fills `span` from what `sources` send under `key`, before or after this call.
  Handle receive(const std::string& key, const Span& span, const std::vector<std::string>& sources,
                 const ReceiveOptions& options = {});
  /// Counts as one of `receivers` that is done with `key`, without reading it.
  void decline(const std::string& key, const std::vector<std::string>& sources, int receivers = 1);

  /// Cancels what is open, and returns once nothing touches a cache or an arena.
  void close() noexcept;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace kvferry
