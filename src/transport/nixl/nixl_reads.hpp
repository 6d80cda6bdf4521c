#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "runtime/clock.hpp"
#include "transport/link.hpp"
#include "transport/nixl/nixl_agent.hpp"

namespace kvferry::detail {

/// The reads that one agent has under way on NIXL.
///
/// NIXL cannot cancel a read, and one from a peer that has stopped never ends. Such orphans are
/// ended by replacing the NIXL agent, at a moment when it has no other reads.
class NixlReads {
 public:
  using Piece = NixlAgent::Pieces::Piece;

  struct Request {
    LinkId link = 0;
    std::uint64_t ticket = 0;  ///< The sender's name for it.
    std::uint64_t operation = 0;
  };

  struct Ended {
    Request request;
    std::string failure{};
  };

  explicit NixlReads(NixlAgent::Options options);

  void register_memory(Memory memory, Piece piece);
  /// The peer's latest metadata.
  void learn(LinkId link, std::string metadata);
  /// Its reads become orphans.
  void forget(LinkId link);

  /// Every call leads to one ending, also where the read cannot start.
  void start(Request request, Memory to_memory, Piece to, Memory from_memory, std::uintptr_t from);
  /// Makes progress, and appends the reads that have ended.
  void collect(std::vector<Ended>& ended);

  [[nodiscard]] bool idle() const { return reads_.empty() && failed_.empty(); }
  /// When `collect` must run again.
  [[nodiscard]] Time deadline() const;

 private:
  struct Peer {
    std::string metadata;
    std::string name;  ///< Once the agent has met it.
    bool current = false;
  };

  struct Wanted {
    Request request;
    Memory to_memory;
    Piece to;
    Memory from_memory;
    std::uintptr_t from = 0;
  };

  struct Running {
    Request request;
    std::uint64_t host_bytes = 0;
    NixlAgent::Read read;
  };

  NixlAgent& agent();
  void post_wanted();
  void post(const Wanted& wanted);
  [[nodiscard]] bool has_live_reads() const;
  void forget_unused();

  NixlAgent::Options options_;
  std::vector<std::pair<Memory, Piece>> memories_;
  std::map<LinkId, Peer> peers_;
  std::vector<std::string> unused_;  ///< Peers that the agent knows, and whose link has gone.
  std::optional<NixlAgent> agent_;
  std::list<Wanted> wanted_;  ///< Each waits for running reads of its link.
  std::list<Running> reads_;
  std::vector<Ended> failed_;
  Time last_orphaned_;
};

}  // namespace kvferry::detail
