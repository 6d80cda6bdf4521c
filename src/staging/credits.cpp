#include "staging/credits.hpp"

#include <algorithm>
#include <bit>

#include "runtime/require.hpp"

namespace kvferry::detail {
namespace {

constexpr std::uint64_t kMiB = 1U << 20U;
constexpr std::uint64_t kMinChunksPerArena = 8;
constexpr std::uint64_t kMinGranule = 256;
constexpr std::uint64_t kMaxGranules = 1U << 16U;

std::uint64_t default_bytes(Memory::Kind kind) {
  if (kind == Memory::Kind::device) return 1024 * kMiB;
  // Beside a running model, a GPU serves chunks in bursts. The lane must have work in between.
  return kind == Memory::Kind::pinned ? 256 * kMiB : 32 * kMiB;
}

}  // namespace

// Device chunks are large because each chunk costs launches and, on a shared GPU, a context switch.
// Host chunks are small so that a chunk is still in the CPU's cache when it is read.
ArenaSizes ArenaSizes::choose(Memory::Kind kind, std::uint64_t wanted) {
  const bool on_device = kind == Memory::Kind::device;
  const std::uint64_t bytes = wanted == 0 ? default_bytes(kind) : wanted;
  const std::uint64_t chunk =
      std::min(on_device ? 128 * kMiB : 4 * kMiB, std::bit_floor(bytes / kMinChunksPerArena));
  const std::uint64_t granule =
      std::clamp(std::bit_floor(bytes) / kMaxGranules, kMinGranule, chunk);
  return {.bytes = bytes / granule * granule, .chunk_bytes = chunk, .granule = granule};
}

Credits::SubArenas& Credits::sub_arenas(Memory memory) {
  if (const auto known = arenas_.find(memory); known != arenas_.end()) return known->second;
  const auto [bytes, chunk, granule] = sizes(memory.kind);
  const std::uint64_t shared = bytes - 2 * chunk;
  SubArenas fresh{{{.start = 0, .allocator = {shared, granule}},
                   {.start = shared, .allocator = {chunk, granule}},
                   {.start = shared + chunk, .allocator = {chunk, granule}}}};
  return arenas_.emplace(memory, std::move(fresh)).first->second;
}

std::optional<ArenaRegion> Credits::acquire(Role role, Memory memory, std::uint64_t bytes) {
  SubArenas& all = sub_arenas(memory);
  SubArena& reserve = all[role == Role::sender ? 1 : 2];
  require(bytes <= reserve.allocator.capacity(), "a chunk of ", bytes,
          " B is larger than this arena's largest region, ", reserve.allocator.capacity(), " B");
  const std::optional<ArenaRegion> shared = acquire_shared(memory, bytes);
  return shared ? shared : acquire_from(reserve, memory, bytes);
}

std::optional<ArenaRegion> Credits::acquire_shared(Memory memory, std::uint64_t bytes) {
  return acquire_from(sub_arenas(memory).front(), memory, bytes);
}

std::optional<ArenaRegion> Credits::acquire_from(SubArena& sub_arena, Memory memory,
                                                 std::uint64_t bytes) {
  const std::optional<std::uint64_t> offset = sub_arena.allocator.allocate(bytes);
  if (!offset) return std::nullopt;
  return ArenaRegion{.memory = memory, .offset = sub_arena.start + *offset, .bytes = bytes};
}

void Credits::release(const ArenaRegion& region) {
  SubArenas& all = sub_arenas(region.memory);
  SubArena& sub_arena = *std::ranges::find_if(
      all.rbegin(), all.rend(), [&](const SubArena& each) { return each.start <= region.offset; });
  sub_arena.allocator.free(region.offset - sub_arena.start);
}

std::uint64_t Credits::free_bytes(Role role, Memory memory) {
  const auto free = [](const SubArena& sub_arena) {
    return sub_arena.allocator.capacity() - sub_arena.allocator.in_use();
  };
  const SubArenas& all = sub_arenas(memory);
  return free(all[0]) + free(all[role == Role::sender ? 1 : 2]);
}

std::uint64_t Credits::in_use() const {
  std::uint64_t bytes = 0;
  for (const auto& [memory, all] : arenas_) {
    for (const SubArena& sub_arena : all) bytes += sub_arena.allocator.in_use();
  }
  return bytes;
}

}  // namespace kvferry::detail
