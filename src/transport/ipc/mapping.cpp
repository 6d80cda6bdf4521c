#include "transport/ipc/mapping.hpp"

#include <utility>

#include "layout/limits.hpp"
#include "runtime/gpu.hpp"
#include "runtime/require.hpp"
#include "runtime/trace.hpp"
#include "transport/ipc/fd_server.hpp"
#include "transport/ipc/process_identity.hpp"

namespace kvferry::detail {
namespace {

bool fits(const CacheData& cache, std::size_t plane, std::size_t layer, std::uint64_t offset,
          gpu::Allocation allocation) {
  const Range bytes = footprint(cache.spec.planes[plane], cache.layouts[plane], layer);
  return offset <= allocation.bytes && std::cmp_less_equal(-bytes.start, offset) &&
         std::cmp_less_equal(bytes.stop, allocation.bytes - offset);
}

/// Maps each of the export's memories, and returns their addresses. `cache` owns the mappings.
std::vector<gpu::Allocation> map_memories(const CacheExport& exported, CacheData& cache) {
  const int device = cache.device.index;
  std::vector<gpu::Allocation> memories;
  std::uint64_t segment = 0;
  for (const ExportedMemory& memory : exported.memories) {
    if (memory.segments.empty()) {
      const gpu::Allocation mapped = memories.emplace_back(gpu::import_allocation(memory.handle));
      cache.owners.emplace_back(
          reinterpret_cast<const void*>(mapped.base),
          [mapped, device](const void*) { gpu::close_import(mapped, device); });
      continue;
    }
    std::uint64_t total = 0;
    for (const std::uint64_t bytes : memory.segments) {
      require(
          std::cmp_less_equal(bytes, kMaxBytes) && std::cmp_less_equal(total += bytes, kMaxBytes),
          "its segments are too large");
    }
    const auto range = std::make_shared<gpu::VmmMapping>(total, device);
    for (const std::uint64_t bytes : memory.segments)
      range->append(fetch_segment_fd(exported.fd_server, exported.cache, segment++), bytes);
    memories.push_back(range->open());
    cache.owners.push_back(range);
  }
  return memories;
}

CachePtr import_gpu_memory(const CacheData& described, const CacheExport& exported, Device reader) {
  const gpu::DeviceScope scope(reader.index);
  auto cache = std::make_shared<CacheData>(described);
  cache->device = reader;
  const std::vector<gpu::Allocation> memories = map_memories(exported, *cache);
  require(exported.locations.size() == cache->spec.planes.size(), "its export lacks planes");
  for (std::size_t plane = 0; plane < exported.locations.size(); ++plane) {
    require(exported.locations[plane].size() == cache->spec.planes[plane].layers.size(),
            "its export lacks layers");
    std::vector<std::uintptr_t>& bases = cache->bases.emplace_back();
    for (const auto [index, offset] : exported.locations[plane]) {
      require(index < memories.size() && fits(*cache, plane, bases.size(), offset, memories[index]),
              "its arrays reach outside its allocations");
      bases.push_back(memories[index].base + offset);
    }
  }
  return cache;
}

}  // namespace

// A GPU that this process cannot see may still be reachable. Only an attempt to map can tell, so
// such a GPU passes if it is on this host.
void require_reachable(const std::string& gpu_uuid, const std::string& host, Device reader) {
  for (int owner = 0; owner < gpu_count(); ++owner) {
    if (gpu::properties(owner).uuid != gpu_uuid) continue;
    require(owner == reader.index || gpu::can_access_peer(reader.index, owner), "the source is on ",
            Device::gpu(owner), ", which ", reader, " cannot reach");
    return;
  }
  require(!host.empty() && host == this_host(), "the source is on another host");
}

CacheMapping import_cache(const CacheData& described, const CacheExport& exported, Device reader) {
  const Trace trace("map");
  CachePtr local;
  if (exported.process == this_process()) {
    local = find_local_cache(exported.cache);
    require(local != nullptr, "the source's cache is gone");
    if (local->device == reader) return {.cache = local, .owner = nullptr};
  }
  require(exported.refusal.empty(), exported.refusal);
  require(reader.is_gpu(), "the destination's cache is in host memory that is not pinned");
  require_reachable(exported.gpu, exported.host, reader);
  // Segments are mapped again even within one process, so that the owner's mapping is not changed.
  if (local && exported.fd_server.empty()) {
    const gpu::DeviceScope scope(reader.index);
    gpu::enable_peer_access(local->device.index);
    return {.cache = local, .owner = nullptr};
  }
  const CachePtr cache = import_gpu_memory(described, exported, reader);
  return {.cache = cache, .owner = cache};
}

}  // namespace kvferry::detail
