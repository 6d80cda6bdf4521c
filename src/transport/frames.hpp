// The frames on a connection between two agents; docs/protocol.md gives their sequence. They open
// the connection, set up its lanes, announce chunks, and carry the protocol's messages.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>

#include "transport/lane_kind.hpp"

namespace kvferry::detail {

auto fields(MaybeConst<Memory> auto& x) { return std::tie(x.kind, x.gpu); }

namespace frame {

/// The first frame from the side that has connected. With a token, the connection is to be stream
/// `index` of the `count` that make up a link's TCP lane. Without, it is a new link.
struct Join {
  std::string token{};
  std::uint32_t index = 0;
  std::uint32_t count = 0;
  std::string address{};  ///< For a link: the receiver's `Agent::address`, for errors and the log.
};

/// The answer to Join.
struct Admit {
  std::string host{};  ///< The sender's `this_host()`.
};

/// Says why the connection is about to close.
struct Refuse {
  std::string reason;
};

/// One of the protocol's messages.
struct Message {
  std::string_view bytes;  ///< Points into the memory that the frame was decoded from.
};

/// The receiver wants to try a lane for chunks that the sender stages in `memory`.
struct LaneRequest {
  std::uint64_t number = 0;  ///< Rises with each request on a link, of this type or the next.
  LaneKind lane = LaneKind::tcp;
  Memory memory;
  bool dry_run = false;  ///< Make no arena yet. In shared memory, offer a small buffer.
};

/// The receiver asks for a chunk of known bytes, to see whether the lane works.
struct ProbeRequest {
  std::uint64_t number = 0;
  LaneKind lane = LaneKind::tcp;
  Memory memory;
  std::uint64_t bytes = 0;
};

/// The answer to a LaneRequest, and to a ProbeRequest that the sender cannot meet.
struct LaneAnswer {
  std::uint64_t number = 0;
  std::string details{};  ///< What the lane needs in order to connect, in the lane's own encoding.
  std::string refusal{};  ///< If not empty, why the sender cannot use the lane.
};

/// The sender has a chunk ready in `memory`. A probe's tag has transfer 0, and its request's
/// number.
struct Chunk {
  std::uint64_t ticket = 0;
  ChunkTag tag;
  LaneKind lane = LaneKind::tcp;
  Memory memory;
  std::uint64_t bytes = 0;
  std::string location{};  ///< Where the chunk can be had, in the lane's own encoding.
};

/// The receiver has finished with the sender's copy of a chunk.
struct Release {
  std::uint64_t ticket = 0;
};

auto fields(MaybeConst<Join> auto& x) { return std::tie(x.token, x.index, x.count, x.address); }
auto fields(MaybeConst<Admit> auto& x) { return std::tie(x.host); }
auto fields(MaybeConst<Refuse> auto& x) { return std::tie(x.reason); }
auto fields(MaybeConst<Message> auto& x) { return std::tie(x.bytes); }
auto fields(MaybeConst<LaneRequest> auto& x) {
  return std::tie(x.number, x.lane, x.memory, x.dry_run);
}
auto fields(MaybeConst<LaneAnswer> auto& x) { return std::tie(x.number, x.details, x.refusal); }
auto fields(MaybeConst<ProbeRequest> auto& x) {
  return std::tie(x.number, x.lane, x.memory, x.bytes);
}
auto fields(MaybeConst<Chunk> auto& x) {
  return std::tie(x.ticket, x.tag, x.lane, x.memory, x.bytes, x.location);
}
auto fields(MaybeConst<Release> auto& x) { return std::tie(x.ticket); }

}  // namespace frame

/// A frame's index in this list is its type on the wire.
using Frame =
    std::variant<frame::Join, frame::Admit, frame::Refuse, frame::Message, frame::LaneRequest,
                 frame::LaneAnswer, frame::ProbeRequest, frame::Chunk, frame::Release>;

/// The encoding of frames, and of what a lane puts inside them.
template <typename T>
std::string to_wire(const T& value) {
  return to_bytes(value, Encoding::extensible);
}

template <typename T>
T from_wire(std::string_view bytes) {
  return from_bytes<T>(bytes, Encoding::extensible);
}

}  // namespace kvferry::detail
