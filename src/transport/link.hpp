// The ids and limits that the transport shares with the protocol.
#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime/serialize.hpp"

namespace kvferry::detail {

/// Names a link: one connection between two agents. The receiving agent opens the link, so a link
/// is outbound for the receiver and inbound for the sender. Ids are never reused.
using LinkId = std::uint64_t;

/// This bit is set in the ids of inbound links. The caller of `Transport::connect` picks an id
/// without it.
constexpr LinkId kInbound = LinkId{1} << 63U;

constexpr bool is_inbound(LinkId link) { return (link & kInbound) != 0; }

/// The error for a link whose connection has failed.
inline Error peer_gone(std::string_view cause) {
  return {ErrorCode::peer_lost, concat("the peer is gone or cannot be reached (", cause, ")")};
}

/// The error for a link on which the peer has sent something invalid.
inline Error broken_protocol(const Error& cause) {
  return {ErrorCode::peer_lost, concat("the protocol was broken: ", cause.what())};
}

constexpr std::size_t kMaxMessageBytes = 64U << 20U;

/// Names a chunk on its link.
struct ChunkTag {
  std::uint64_t transfer = 0;
  std::uint64_t index = 0;

  bool operator==(const ChunkTag&) const = default;
};

auto fields(MaybeConst<ChunkTag> auto& x) { return std::tie(x.transfer, x.index); }

}  // namespace kvferry::detail
