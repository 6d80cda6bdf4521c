// What another agent needs to map a cache. An export holds handles and offsets, never an address.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "runtime/serialize.hpp"

namespace kvferry::detail {

/// A contiguous range of device memory: either an ordinary allocation, which has a CUDA IPC handle,
/// or a run of virtual-memory segments.
struct ExportedMemory {
  std::string handle{};
  /// The size of each segment. Segments are numbered consecutively across the whole export.
  std::vector<std::uint64_t> segments{};
};

/// The base of one layer's array, as an index into `memories` and an offset.
struct LayerLocation {
  std::uint32_t memory = 0;
  std::uint64_t offset = 0;
};

struct CacheExport {
  /// The exporter's `this_process()`, or 0 if the exporter shares nothing.
  std::uint64_t process = 0;
  std::uint64_t cache = 0;
  std::string refusal;    ///< Why no other process can map the cache, or empty.
  std::string host;       ///< The exporter's `this_host()`.
  std::string gpu;        ///< The UUID of the cache's GPU.
  std::string fd_server;  ///< The name of the FdServer, if the cache has segments.
  std::vector<ExportedMemory> memories;
  std::vector<std::vector<LayerLocation>> locations;  ///< By plane and layer.
};

auto fields(MaybeConst<ExportedMemory> auto& x) { return std::tie(x.handle, x.segments); }
auto fields(MaybeConst<LayerLocation> auto& x) { return std::tie(x.memory, x.offset); }
auto fields(MaybeConst<CacheExport> auto& x) {
  return std::tie(x.process, x.cache, x.refusal, x.host, x.gpu, x.fd_server, x.memories,
                  x.locations);
}

}  // namespace kvferry::detail
