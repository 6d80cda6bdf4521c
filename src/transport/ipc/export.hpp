// What another agent needs to map a cache. It holds handles and offsets, never an address.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "runtime/serialize.hpp"

namespace kvferry::detail {

/// Contiguous device memory: an ordinary allocation, or segments of virtual memory.
struct SharedMemory {
  std::string handle{};
  std::vector<std::uint64_t> segments{};  ///< Their sizes. They are numbered through the export.
};

/// Where one layer's base lies.
struct Place {
  std::uint32_t memory = 0;
  std::uint64_t offset = 0;
};

struct Export {
  std::uint64_t process = 0;  ///< Random, and different in each process; 0 if nothing is shared.
  std::uint64_t cache = 0;
  std::string obstacle;   ///< Why no other process can map it, or empty.
  std::string host;       ///< Its kernel's boot id.
  std::string gpu;        ///< Its UUID.
  std::string fd_server;  ///< The socket that hands out its segments, if it has any.
  std::vector<SharedMemory> memories;
  std::vector<std::vector<Place>> places;  ///< By plane and layer.
};

auto fields(Like<SharedMemory> auto& x) { return std::tie(x.handle, x.segments); }
auto fields(Like<Place> auto& x) { return std::tie(x.memory, x.offset); }
auto fields(Like<Export> auto& x) {
  return std::tie(x.process, x.cache, x.obstacle, x.host, x.gpu, x.fd_server, x.memories, x.places);
}

}  // namespace kvferry::detail
