// The protocol's whole contact with the world: events go in, actions come out.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "kvferry/stats.hpp"
#include "layout/plan.hpp"
#include "runtime/clock.hpp"
#include "staging/credits.hpp"
#include "transfer/protocol/messages.hpp"
#include "transport/ipc/mapping.hpp"
#include "transport/link.hpp"

namespace kvferry::detail {

/// A kernel or a transport operation under way.
struct OperationId {
  Role role = Role::sender;
  std::uint32_t slot = 0;
};

namespace event {

struct Send {
  TransferId id = 0;
  std::string key;
  SpanPtr span;
  std::shared_ptr<const Export> exported;
  Duration ttl{};
  bool ready = true;  ///< Otherwise Ready events follow.
  std::string meta{};
  Duration max_ttl{};
};

struct Receive {
  TransferId id = 0;
  std::string key;
  SpanPtr span;
  std::vector<std::string> sources;
  int receivers = 1;
  bool ready = true;  ///< Otherwise a StreamReached follows.
  /// For a span in host memory: a GPU that can write it, and so copy from GPUs directly.
  std::optional<int> pinned_through{};

  /// What runs a direct copy from a cache on `source`.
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
  std::string reason;
};

struct MessageArrived {
  LinkId link = 0;
  std::string_view bytes;  ///< Only read during the call.
};

struct ChunkAnnounced {
  LinkId link = 0;
  ChunkTag tag;
  std::uint64_t bytes = 0;
  void* announcement = nullptr;
};

/// The answer to FindRoute.
struct RouteFound {
  LinkId link = 0;
  std::uint64_t cache = 0;
  Device reader;
  Mapping mapping;
  std::string obstacle;    ///< Why there is no mapping, or empty.
  bool transient = false;  ///< The obstacle is a failure that may pass.
  bool carries_device_memory = false;
};

/// The answer to RunPlan, SumCells, SendChunk and ReadChunk: the memory is no longer touched. For
/// a chunk it comes soon after the end of its link, at the latest.
struct OperationEnded {
  OperationId operation;
  std::optional<Error> error;
  std::uint64_t checksum = 0;
};

}  // namespace event

using Event =
    std::variant<event::Tick, event::Send, event::Receive, event::Decline, event::Renew,
                 event::Recall, event::Ready, event::StreamReached, event::Cancel, event::Close,
                 event::LinkAccepted, event::LinkLost, event::MessageArrived, event::ChunkAnnounced,
                 event::RouteFound, event::OperationEnded>;

namespace action {

struct Connect {
  LinkId link = 0;
  std::string address;
};

struct Disconnect {
  LinkId link = 0;
  bool linger = false;
};

struct Say {
  LinkId link = 0;
  Message message;
};

/// Find out how `reader` can get at a peer's cache. With no export, no mapping is wanted.
struct FindRoute {
  LinkId link = 0;
  std::uint64_t cache = 0;
  Device reader;
  CachePtr described;
  std::shared_ptr<const Export> exported;
};

/// A gather into `region`, a scatter from it, or without one a direct copy.
struct RunPlan {
  OperationId operation;
  std::shared_ptr<const Plan> plan;
  Chunk chunk;
  Device device;
  std::optional<Region> region;
  bool to_host = false;  ///< A direct copy that a GPU makes into pinned memory.
};

/// The checksum of the cells of a gather or a scatter.
struct SumCells {
  OperationId operation;
  std::shared_ptr<const Plan> plan;
  Device device;
};

struct SendChunk {
  OperationId operation;
  LinkId link = 0;
  ChunkTag tag;
  Region region;
};

struct ReadChunk {
  OperationId operation;
  void* announcement = nullptr;
  Region region;
};

struct DropChunk {
  void* announcement = nullptr;
};

/// The transfer is about to end, so a thread that sleeps on it had better wake now.
struct Rouse {
  TransferId id = 0;
};

/// Exactly once for each Send and Receive, when nothing touches its blocks any more.
struct Finish {
  TransferId id = 0;
  Stats stats;
  std::optional<Error> error;
  std::string meta{};
};

/// For the log and the counters: a peer was lost or refused, or has said goodbye.
struct ReportLoss {
  Role role = Role::sender;  ///< This agent's.
  std::string peer;
  std::string reason;
  bool orderly = false;
};

}  // namespace action

using Action =
    std::variant<action::Connect, action::Disconnect, action::Say, action::FindRoute,
                 action::RunPlan, action::SendChunk, action::ReadChunk, action::DropChunk,
                 action::SumCells, action::Rouse, action::Finish, action::ReportLoss>;

}  // namespace kvferry::detail
