#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "runtime/buffer.hpp"
#include "runtime/clock.hpp"
#include "transport/nixl/nixl_api.hpp"

namespace kvferry::detail {

/// Owns one NIXL agent on NIXL's UCX back end, with no listener. Use it from one thread at a time.
/// After destruction, none of the agent's reads writes memory, and no peer reads the agent's
/// memory.
class NixlAgent {
 public:
  struct Options {
    std::string library;
    bool loopback_only = true;
    bool ipv6 = false;
    Duration timeout{};  ///< AgentOptions::timeout.
    /// Peers read from this agent. Such an agent runs a progress thread, because over TCP a read
    /// needs work from both sides.
    bool serves = false;
  };

  struct AddressRange {
    std::uintptr_t address = 0;
    std::uint64_t bytes = 0;
  };

  /// Address ranges within one kind of memory.
  struct RangeList {
    Memory memory;
    std::span<const AddressRange> list;
  };

  /// Destroying a Read does not stop the transfer. Each Read must be destroyed before its agent.
  using Read = std::shared_ptr<void>;

  explicit NixlAgent(const Options& options);

  /// The memory stays registered for as long as the agent lives.
  void register_memory(Memory memory, AddressRange range);
  /// What a peer needs to read the memory that is registered now.
  [[nodiscard]] std::string metadata() const;
  /// Loads a peer's metadata, and returns the peer's name.
  std::string add_peer(std::string_view metadata);
  void remove_peer(const std::string& peer) noexcept;

  Read prepare_read(const RangeList& to, const RangeList& from, const std::string& peer);
  /// Posts a prepared read, and returns it.
  Read start(Read read);
  /// Makes progress, and returns whether the read has ended. Throws if the read has failed.
  bool finished(const Read& read);

 private:
  using Owned = std::unique_ptr<void, NixlApi::Status (*)(NixlApi::Object)>;

  [[nodiscard]] Owned describe(const RangeList& ranges) const;

  const NixlApi* api_;
  Owned agent_;
};

}  // namespace kvferry::detail
