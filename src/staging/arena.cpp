#include "staging/arena.hpp"

#include "runtime/require.hpp"
#include "runtime/trace.hpp"

namespace kvferry::detail {

const std::shared_ptr<const Buffer>& Arenas::in(Memory memory) {
  if (const auto known = arenas_.find(memory); known != arenas_.end()) return known->second;
  try {
    return make(memory, shareable_);
  } catch (const Error&) {
    if (!shareable_) throw;
  }
  return make(memory, false);
}

const std::shared_ptr<const Buffer>& Arenas::shared(Memory memory) {
  if (!arenas_.contains(memory)) return make(memory, true);
  const std::shared_ptr<const Buffer>& arena = arenas_.at(memory);
  require(memory.kind == Memory::Kind::device || arena->file().valid(),
          "its arena could not be made in shared memory");
  return arena;
}

const std::shared_ptr<const Buffer>& Arenas::make(Memory memory, bool shareable) {
  const Trace trace("make arena");
  const std::uint64_t bytes = ArenaSizes::choose(memory.kind, arena_bytes_).bytes;
  std::shared_ptr<const Buffer> arena;
  try {
    arena = std::make_shared<Buffer>(shareable ? Buffer::shareable(memory, bytes)
                                               : Buffer(memory, bytes));
  } catch (const Error& error) {
    fail(error.code(), "no arena could be made; a smaller arena_bytes may help: ", error.what());
  }
  total_bytes_ += bytes;
  return arenas_[memory] = std::move(arena);
}

const Buffer& Arenas::containing(const ArenaRegion& region) {
  const Buffer& arena = *in(region.memory);
  require(region.offset <= arena.size() && region.bytes <= arena.size() - region.offset,
          "a region of ", region.bytes, " B at offset ", region.offset, " is not in this arena of ",
          arena.size(), " B");
  return arena;
}

}  // namespace kvferry::detail
