// What the protocol knows about lanes. A lane is a way for a cache's bytes to reach a peer.
#pragma once

#include <array>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <string>
#include <tuple>

#include "runtime/buffer.hpp"
#include "transport/link.hpp"

namespace kvferry::detail {

/// The values are part of the wire format. All lanes but `direct` carry the staged path's chunks.
enum class LaneKind : std::uint8_t { direct, shared_memory, tcp, ucx, nixl };

/// As in Stats::lane.
constexpr std::array kLaneNames{"direct", "shared_memory", "tcp", "ucx", "nixl"};

/// False for a lane that only a later release has.
constexpr bool is_known(LaneKind lane) {
  return static_cast<std::size_t>(lane) < kLaneNames.size();
}
constexpr const char* name_of(LaneKind lane) {
  return is_known(lane) ? kLaneNames.at(static_cast<std::size_t>(lane)) : "unknown";
}

/// Whether the receiver scatters a chunk straight from the sender's arena, without reading it into
/// an arena of its own.
constexpr bool lends_chunks(LaneKind lane) { return lane == LaneKind::shared_memory; }

/// What a lane is chosen for: the devices of the two caches, each as its own process numbers it.
struct Route {
  LinkId link = 0;
  Device source;
  Device destination;

  bool operator<(const Route& other) const { return key() < other.key(); }

 private:
  [[nodiscard]] std::tuple<LinkId, Memory, Memory> key() const {
    return {link, Memory::of(source), Memory::of(destination)};
  }
};

struct LaneChoice {
  LaneKind lane = LaneKind::tcp;
  bool through_device = false;  ///< Chunks travel from GPU memory to GPU memory.
  std::string reason{};         ///< Why faster lanes failed; empty if none was expected to work.
};

/// Where a chunk is staged on its way from or to a cache on `device`.
inline Memory staging_memory(Device device, bool through_device) {
  if (!device.is_gpu()) return {};
  return {.kind = through_device ? Memory::Kind::device : Memory::Kind::pinned,
          .gpu = device.index};
}

}  // namespace kvferry::detail
