#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>

#include "runtime/buffer.hpp"
#include "staging/buddy.hpp"

namespace kvferry::detail {

enum class Role : std::uint8_t { sender, receiver };

/// A part of the arena in some memory.
struct Region {
  Memory memory;
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
};

/// The sizes of one arena.
struct ArenaSizes {
  static constexpr std::uint64_t kLeastBytes = 64U << 10U;
  static constexpr std::uint64_t kMostBytes = std::uint64_t{1} << 40U;

  std::uint64_t bytes;
  std::uint64_t chunk_bytes;  ///< A power of two: the largest region.
  std::uint64_t granule;      ///< A power of two: the smallest.

  /// `wanted` is the agent's option: 0, or a size within the limits above.
  static ArenaSizes choose(Memory::Kind kind, std::uint64_t wanted);
};

/// Decides who may use which region of an agent's arenas, without touching memory.
///
/// Each role has room for one chunk that the other cannot take. So two agents that have granted
/// each other all that they could can both still gather, and neither role starves.
class Credits {
 public:
  explicit Credits(std::uint64_t arena_bytes) : arena_bytes_(arena_bytes) {}

  [[nodiscard]] ArenaSizes sizes(Memory::Kind kind) const {
    return ArenaSizes::choose(kind, arena_bytes_);
  }

  /// Nothing while the arena is too full. Throws if `bytes` is more than a chunk.
  std::optional<Region> take(Role role, Memory memory, std::uint64_t bytes);
  /// The same for work that may have to wait for a peer, and so gets no role's own room.
  std::optional<Region> take_spare(Memory memory, std::uint64_t bytes);
  void give_back(const Region& region);

  [[nodiscard]] std::uint64_t in_use() const;
  /// The free bytes that a role may use, in whatever pieces.
  std::uint64_t room(Role role, Memory memory);

 private:
  struct Zone {
    std::uint64_t start;
    BuddyAllocator allocator;
  };
  /// The shared zone, then each role's own.
  using Zones = std::array<Zone, 3>;

  Zones& zones(Memory memory);
  static std::optional<Region> take_from(Zone& zone, Memory memory, std::uint64_t bytes);

  std::uint64_t arena_bytes_;
  std::map<Memory, Zones> arenas_;
};

}  // namespace kvferry::detail
