// The protocol's whole interface to the outside: events go in, and actions come out.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "copy/packing.hpp"
#include "kvferry/stats.hpp"
#include "layout/plan.hpp"
#include "runtime/clock.hpp"
#include "staging/credits.hpp"
#include "transfer/protocol/messages.hpp"
#include "transport/ipc/mapping.hpp"
#include "transport/link.hpp"

namespace kvferry::detail {

/// Names a running kernel or transport operation by the slot that it occupies.
struct OperationId {
  Role role = Role::sender;
  std::uint32_t slot = 0;
};

namespace event {

struct Send {
  TransferId id = 0;
  std::string key;
  SpanPtr span;
  std::shared_ptr<const CacheExport> exported;
  Duration ttl{};
  bool ready = true;  ///< If false, Ready events follow.
  std::string meta{};
  Duration max_ttl{};
};

struct Receive {
  TransferId id = 0;
  std::string key;
  SpanPtr span;
  std::vector<std::string> sources;
  int receivers = 1;
  bool ready = true;  ///< If false, a StreamReached event follows.
  /// For a span in pinned host memory: the GPU that can write the span, and so can copy into it
  /// directly from GPUs.
  std::optional<int> pinned_through{};
  Duration wait_for_send{};
  bool may_stage = false;  ///< Although the agent's path is `Path::direct`.

  /// The device that runs a direct copy from a cache on `source`.
  [[nodiscard]] Device reader(Device source) const {
    return pinned_through && source.is_gpu() ? Device::gpu(*pinned_through) : span->cache->device;
  }
};

struct Decline {
  std::string key;
  std::vector<std::string> sources;
  int receivers = 1;
};

struct Renew {
  std::string key;
  std::vector<std::string> sources;
};

struct Recall {
  std::string key;
};

/// More of a send has been written.
struct Ready {
  TransferId id = 0;
  Readiness more;
  std::string meta{};
};

/// The caller's stream has finished the work that it had when the receive was started.
struct StreamReached {
  TransferId id = 0;
};

struct Cancel {
  TransferId id = 0;
  Error cause{ErrorCode::cancelled, "it was cancelled"};
};

struct Close {};
/// Due at Protocol::deadline().
struct Tick {};

struct LinkAccepted {
  LinkId link = 0;
  std::string peer;
};

struct LinkLost {
  LinkId link = 0;
  Error cause{ErrorCode::peer_lost, ""};
};

struct MessageArrived {
  LinkId link = 0;
  std::string_view bytes;  ///< Valid only during the call of Protocol::on.
};

struct ChunkAnnounced {
  LinkId link = 0;
  LaneKind lane = LaneKind::tcp;
  ChunkTag tag;
  std::uint64_t bytes = 0;
  void* announcement = nullptr;
};

/// The answer to MapCache.
struct MapEnded {
  LinkId link = 0;
  std::uint64_t cache = 0;
  Device reader;
  CacheMapping mapping;
  std::optional<Error> error;  ///< Why the attempt to map failed.
};

/// The answer to OpenLane. If no lane works, the link is lost instead.
struct LaneOpened {
  Route route;
  LaneChoice choice;
};

/// The answer to RunPlan, ComputeChecksum, SendChunk and ReadChunk: the operation no longer touches
/// its memory. A chunk's operation ends soon after its link does, at the latest.
struct OperationEnded {
  OperationId operation;
  std::optional<Error> error;
  std::uint64_t checksum = 0;
  std::uint64_t packed_size = 0;  ///< What a gather has written, if it has packed its chunk.
};

}  // namespace event

using ProtocolEvent =
    std::variant<event::Tick, event::Send, event::Receive, event::Decline, event::Renew,
                 event::Recall, event::Ready, event::StreamReached, event::Cancel, event::Close,
                 event::LinkAccepted, event::LinkLost, event::MessageArrived, event::ChunkAnnounced,
                 event::MapEnded, event::LaneOpened, event::OperationEnded>;

namespace action {

struct Connect {
  LinkId link = 0;
  std::string address;
};

struct Disconnect {
  LinkId link = 0;
  bool linger = false;
};

struct SendMessage {
  LinkId link = 0;
  Message message;
};

/// Map a peer's cache for `reader`.
struct MapCache {
  LinkId link = 0;
  std::uint64_t cache = 0;
  Device reader;
  CachePtr described;
  std::shared_ptr<const CacheExport> exported;
};

/// Find the best lane that works for a route.
struct OpenLane {
  Route route;
};

/// The sender's gather into `region`, or the receiver's scatter from `region` or from `borrowed`.
/// With neither, a direct copy.
struct RunPlan {
  OperationId operation;
  std::shared_ptr<const Plan> plan;
  Chunk chunk;
  Device device;
  std::optional<ArenaRegion> region;
  void* borrowed = nullptr;  ///< The announcement of a chunk that lies in the sender's arena.
  bool to_host = false;      ///< A direct copy that a GPU makes into pinned memory.
  /// The chunk is packed like this. A gather whose cells do not fit writes them unpacked.
  std::optional<packing::Layout> packed{};
};

/// Compute the checksum of the cells that a gather plan or a scatter plan covers.
struct ComputeChecksum {
  OperationId operation;
  std::shared_ptr<const Plan> plan;
  Device device;
};

struct SendChunk {
  OperationId operation;
  LinkId link = 0;
  LaneKind lane = LaneKind::tcp;
  ChunkTag tag;
  ArenaRegion region;
};

struct ReadChunk {
  OperationId operation;
  void* announcement = nullptr;
  ArenaRegion region;
};

/// Tell the sender that a chunk will not be read, or that the scatter of a borrowed chunk has
/// ended.
struct ReleaseChunk {
  void* announcement = nullptr;
};

/// The transfer is about to end. Waking a thread is slow, so wake the transfer's waiters early.
struct WakeWaiter {
  TransferId id = 0;
};

/// Emitted exactly once for each Send and Receive, when nothing touches the span's blocks any more.
struct Finish {
  TransferId id = 0;
  Stats stats;
  std::optional<Error> error;
  std::string meta{};
};

/// For the log and the counters: a peer was lost or refused, or has said goodbye.
struct ReportLoss {
  Role role = Role::sender;  ///< This agent's role on the link.
  std::string peer;
  std::string reason;
  bool orderly = false;
};

}  // namespace action

using ProtocolAction =
    std::variant<action::Connect, action::Disconnect, action::SendMessage, action::MapCache,
                 action::OpenLane, action::RunPlan, action::SendChunk, action::ReadChunk,
                 action::ReleaseChunk, action::ComputeChecksum, action::WakeWaiter, action::Finish,
                 action::ReportLoss>;

}  // namespace kvferry::detail
