#include "staging/arena.hpp"

#include "runtime/require.hpp"

namespace kvferry::detail {

std::byte* Arena::address(const ArenaRegion& region, std::uint64_t bytes) const {
  require(bytes <= region.bytes, "a chunk of ", bytes, " B is larger than its region of ",
          region.bytes, " B");
  require(region.memory == buffer_.memory() && region.offset <= size() &&
              region.bytes <= size() - region.offset,
          "a region of ", region.bytes, " B at offset ", region.offset, " is not in this arena of ",
          size(), " B");
  return buffer_.data() + region.offset;
}

}  // namespace kvferry::detail
