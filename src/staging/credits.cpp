#include "staging/credits.hpp"

#include <algorithm>
#include <bit>

#include "runtime/require.hpp"

namespace kvferry::detail {
namespace {

constexpr std::uint64_t kMiB = 1U << 20U;
constexpr std::uint64_t kLeastChunks = 8;
constexpr std::uint64_t kLeastGranule = 256;
constexpr std::uint64_t kMostGranules = 1U << 16U;

}  // namespace

// Device chunks are large because each costs launches and, on a shared GPU, a change of process.
// Host chunks are small so that they are still in the processor's cache when they are read.
ArenaSizes ArenaSizes::choose(Memory::Kind kind, std::uint64_t wanted) {
  const bool on_device = kind == Memory::Kind::device;
  const std::uint64_t usual = on_device ? 1024 * kMiB : 32 * kMiB;
  const std::uint64_t bytes = wanted == 0 ? usual : wanted;
  const std::uint64_t chunk =
      std::min(on_device ? 128 * kMiB : 4 * kMiB, std::bit_floor(bytes / kLeastChunks));
  const std::uint64_t granule =
      std::clamp(std::bit_floor(bytes) / kMostGranules, kLeastGranule, chunk);
  return {.bytes = bytes / granule * granule, .chunk_bytes = chunk, .granule = granule};
}

Credits::Zones& Credits::zones(Memory memory) {
  if (const auto known = arenas_.find(memory); known != arenas_.end()) return known->second;
  const auto [bytes, chunk, granule] = sizes(memory.kind);
  const std::uint64_t shared = bytes - 2 * chunk;
  Zones fresh{{{.start = 0, .allocator = {shared, granule}},
               {.start = shared, .allocator = {chunk, granule}},
               {.start = shared + chunk, .allocator = {chunk, granule}}}};
  return arenas_.emplace(memory, std::move(fresh)).first->second;
}

std::optional<Region> Credits::take(Role role, Memory memory, std::uint64_t bytes) {
  Zones& all = zones(memory);
  Zone& own = all[role == Role::sender ? 1 : 2];
  require(bytes <= own.allocator.capacity(), "a chunk of ", bytes,
          " B is larger than this arena's largest region, ", own.allocator.capacity(), " B");
  const std::optional<Region> spare = take_spare(memory, bytes);
  return spare ? spare : take_from(own, memory, bytes);
}

std::optional<Region> Credits::take_spare(Memory memory, std::uint64_t bytes) {
  return take_from(zones(memory).front(), memory, bytes);
}

std::optional<Region> Credits::take_from(Zone& zone, Memory memory, std::uint64_t bytes) {
  const std::optional<std::uint64_t> offset = zone.allocator.allocate(bytes);
  if (!offset) return std::nullopt;
  return Region{.memory = memory, .offset = zone.start + *offset, .bytes = bytes};
}

void Credits::give_back(const Region& region) {
  Zones& all = zones(region.memory);
  Zone& zone = *std::ranges::find_if(all.rbegin(), all.rend(),
                                     [&](const Zone& each) { return each.start <= region.offset; });
  zone.allocator.free(region.offset - zone.start);
}

std::uint64_t Credits::room(Role role, Memory memory) {
  const auto free = [](const Zone& zone) {
    return zone.allocator.capacity() - zone.allocator.in_use();
  };
  const Zones& all = zones(memory);
  return free(all[0]) + free(all[role == Role::sender ? 1 : 2]);
}

std::uint64_t Credits::in_use() const {
  std::uint64_t bytes = 0;
  for (const auto& [memory, all] : arenas_) {
    for (const Zone& zone : all) bytes += zone.allocator.in_use();
  }
  return bytes;
}

}  // namespace kvferry::detail
