#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "runtime/buffer.hpp"
#include "transport/nixl/nixl_api.hpp"

namespace kvferry::detail {

/// One of NIXL's agents on its UCX back end, with no listener. For one thread at a time. Once it is
/// destroyed, none of its reads writes any more, and no peer reads its memory.
class NixlAgent {
 public:
  struct Options {
    std::string library;
    bool loopback_only = true;
    bool ipv6 = false;
    bool serves = false;  ///< It then has a thread, since over TCP a read needs both sides' work.
  };

  /// Pieces of one kind of memory.
  struct Pieces {
    struct Piece {
      std::uintptr_t address = 0;
      std::uint64_t bytes = 0;
    };

    Memory memory;
    std::span<const Piece> list;
  };

  /// Dropping a read does not stop it. It must be dropped before its agent.
  using Read = std::shared_ptr<void>;

  explicit NixlAgent(const Options& options);

  /// For as long as the agent lives.
  void register_memory(Memory memory, Pieces::Piece piece);
  /// What a peer needs to read the memory that is registered now.
  [[nodiscard]] std::string metadata() const;
  /// Takes in a peer's metadata, and returns its name.
  std::string meet(std::string_view metadata);
  void forget(const std::string& peer) noexcept;

  Read prepare_read(const Pieces& to, const Pieces& from, const std::string& peer);
  /// Returns `read`.
  Read start(Read read);
  /// Makes progress. Throws if the read has ended in failure.
  bool finished(const Read& read);

 private:
  using Owned = std::unique_ptr<void, NixlApi::Status (*)(NixlApi::Object)>;

  [[nodiscard]] Owned describe(const Pieces& pieces) const;

  const NixlApi* api_;
  Owned agent_;
};

}  // namespace kvferry::detail
