// Flow control for staged transfers: which role may use which part of an arena.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>

#include "runtime/buffer.hpp"
#include "staging/buddy.hpp"

namespace kvferry::detail {

/// The two halves of an agent. Both stage their chunks in the same arenas.
enum class Role : std::uint8_t { sender, receiver };

/// The place of one chunk, in the arena of `memory`.
struct ArenaRegion {
  Memory memory;
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
};

/// The sizes of one arena.
struct ArenaSizes {
  static constexpr std::uint64_t kMinArenaBytes = 64U << 10U;
  static constexpr std::uint64_t kMaxArenaBytes = std::uint64_t{1} << 40U;

  std::uint64_t bytes;
  std::uint64_t chunk_bytes;  ///< A power of two: the largest region.
  std::uint64_t granule;      ///< A power of two: the smallest region.

  /// `wanted` is AgentOptions::arena_bytes: 0 for the default, or a size within the limits above.
  static ArenaSizes choose(Memory::Kind kind, std::uint64_t wanted);
};

/// Allocates the regions of an agent's arenas. Only offsets are managed here; Arena has the memory.
///
/// Each role has a reserve of one chunk that the other role cannot use. So two agents that have
/// granted each other every region they could can both still gather, and neither role starves.
class Credits {
 public:
  explicit Credits(std::uint64_t arena_bytes) : arena_bytes_(arena_bytes) {}

  [[nodiscard]] ArenaSizes sizes(Memory::Kind kind) const {
    return ArenaSizes::choose(kind, arena_bytes_);
  }

  /// Allocates from the shared part, or else from the role's reserve. Returns nothing while both
  /// are too full. Throws if `bytes` exceeds the largest chunk.
  std::optional<ArenaRegion> acquire(Role role, Memory memory, std::uint64_t bytes);
  /// Allocates only from the shared part. For a chunk that may have to wait for a peer, and so must
  /// not occupy a reserve.
  std::optional<ArenaRegion> acquire_shared(Memory memory, std::uint64_t bytes);
  void release(const ArenaRegion& region);

  [[nodiscard]] std::uint64_t in_use() const;
  /// The free bytes that `role` may use. They need not be contiguous.
  std::uint64_t free_bytes(Role role, Memory memory);

 private:
  struct SubArena {
    std::uint64_t start;
    BuddyAllocator allocator;
  };
  /// The shared part, the sender's reserve and the receiver's reserve, in address order.
  using SubArenas = std::array<SubArena, 3>;

  SubArenas& sub_arenas(Memory memory);
  static std::optional<ArenaRegion> acquire_from(SubArena& sub_arena, Memory memory,
                                                 std::uint64_t bytes);

  std::uint64_t arena_bytes_;
  std::map<Memory, SubArenas> arenas_;
};

}  // namespace kvferry::detail
