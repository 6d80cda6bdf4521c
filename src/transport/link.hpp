#pragma once

#include <cstddef>
#include <cstdint>

namespace kvferry::detail {

/// One connection, from the agent that receives on it to the one that sends. Never reused.
using LinkId = std::uint64_t;

/// Set in the ids of links that a peer opened. Whoever opens a link picks an id without it.
constexpr LinkId kInbound = LinkId{1} << 63U;

constexpr bool is_inbound(LinkId link) { return (link & kInbound) != 0; }

constexpr std::size_t kMaxMessageBytes = 64U << 20U;

/// Names a chunk on its link.
struct ChunkTag {
  std::uint64_t transfer = 0;
  std::uint64_t index = 0;

  bool operator==(const ChunkTag&) const = default;
};

}  // namespace kvferry::detail
