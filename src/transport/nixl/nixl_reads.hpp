#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "runtime/clock.hpp"
#include "transport/lane.hpp"
#include "transport/nixl/nixl_agent.hpp"

namespace kvferry::detail {

/// Queues, runs and polls the NIXL reads of one agent.
///
/// NIXL cannot cancel a read, and a read from a stopped peer never ends. A read whose link has
/// closed is an orphan. Orphans are ended by replacing the NIXL agent, once no other read is
/// running.
class NixlReads {
 public:
  using AddressRange = NixlAgent::AddressRange;

  struct ReadId {
    LinkId link = 0;
    Lane::Done done;
  };

  struct ReadResult {
    ReadId id;
    std::string failure{};
  };

  explicit NixlReads(NixlAgent::Options options);

  /// Does nothing for a range that is registered already.
  void register_memory(Memory memory, AddressRange range);
  /// Records the latest metadata of the link's peer.
  void set_metadata(LinkId link, std::string metadata);
  /// Forgets the link's peer. The link's running reads become orphans.
  void remove_link(LinkId link);

  /// Each call yields exactly one result from `collect`, even if the read cannot start.
  void start(ReadId id, Memory to_memory, AddressRange to, Memory from_memory, std::uintptr_t from);
  /// Makes progress, and appends the reads that have ended.
  void collect(std::vector<ReadResult>& ended);

  /// When `collect` must run again.
  [[nodiscard]] Time deadline() const;

 private:
  struct Peer {
    std::string metadata;
    std::string name;  ///< Empty until the NIXL agent has loaded the peer's metadata.
    bool metadata_loaded = false;
  };

  struct QueuedRead {
    ReadId id;
    Memory to_memory;
    AddressRange to;
    Memory from_memory;
    std::uintptr_t from = 0;
  };

  struct RunningRead {
    ReadId id;
    std::uint64_t host_bytes = 0;
    NixlAgent::Read read;
  };

  NixlAgent& agent();
  void post_queued();
  void post(const QueuedRead& queued);
  [[nodiscard]] bool has_live_reads() const;
  void remove_unlinked_peers();

  NixlAgent::Options options_;
  std::vector<std::pair<Memory, AddressRange>> memories_;
  std::map<LinkId, Peer> peers_;
  /// Peers that the NIXL agent still knows, though their link has closed.
  std::vector<std::string> unlinked_peers_;
  std::optional<NixlAgent> agent_;
  std::list<QueuedRead> queued_;  ///< Held back until the link has fewer bytes in running reads.
  std::list<RunningRead> running_;
  std::vector<ReadResult> failed_;
  Time last_orphaned_;
};

}  // namespace kvferry::detail
