#include "transport/mapping.hpp"

#include <unistd.h>

#include <iterator>
#include <map>
#include <mutex>
#include <random>
#include <utility>

#include "runtime/gpu.hpp"
#include "runtime/require.hpp"
#include "runtime/trace.hpp"

namespace kvferry::detail {
namespace {

std::uint64_t this_process() {
  static const std::uint64_t token = [] {
    std::random_device random;
    return std::uint64_t{random()} << 32U | random();
  }();
  // The pid sets a forked child apart.
  return (token + (static_cast<std::uint64_t>(getpid()) << 1U)) | 1U;
}

/// The caches that this process exports, since CUDA will not open a process's own handles.
class LocalCaches {
 public:
  static LocalCaches& get() {
    static auto& caches = *new LocalCaches;  // Agents may outlive static destructors.
    return caches;
  }

  void add(const CachePtr& cache) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(caches_, [](const auto& entry) { return entry.second.expired(); });
    caches_[cache->id] = cache;
  }

  CachePtr find(std::uint64_t id) {
    const std::scoped_lock lock(mutex_);
    const auto found = caches_.find(id);
    return found == caches_.end() ? nullptr : found->second.lock();
  }

 private:
  std::mutex mutex_;
  std::map<std::uint64_t, std::weak_ptr<const CacheData>> caches_;
};

bool fits(const CacheData& cache, std::size_t plane, std::size_t layer, std::uint64_t offset,
          gpu::Allocation allocation) {
  const Range bytes = footprint(cache.spec.planes[plane], cache.layouts[plane], layer);
  return offset <= allocation.bytes && std::cmp_less_equal(-bytes.start, offset) &&
         std::cmp_less_equal(bytes.stop, allocation.bytes - offset);
}

void export_gpu_memory(const CacheData& cache, Export& exported) {
  const gpu::DeviceScope scope(cache.device.index);
  exported.gpu = gpu::properties(cache.device.index).uuid;
  std::map<std::uintptr_t, std::uint32_t> index_of;
  for (std::size_t plane = 0; plane < cache.bases.size(); ++plane) {
    std::vector<Place>& places = exported.places.emplace_back();
    for (const std::uintptr_t base : cache.bases[plane]) {
      const gpu::Allocation allocation = gpu::allocation_of(base);
      const auto [entry, fresh] =
          index_of.emplace(allocation.base, static_cast<std::uint32_t>(index_of.size()));
      if (fresh) exported.allocations.push_back(gpu::export_allocation(allocation));
      require(fits(cache, plane, places.size(), base - allocation.base, allocation),
              "an array reaches over several allocations");
      places.push_back({.allocation = entry->second, .offset = base - allocation.base});
    }
  }
}

CachePtr import_gpu_memory(const CacheData& described, const Export& exported, Device reader) {
  const gpu::DeviceScope scope(reader.index);
  auto cache = std::make_shared<CacheData>(described);
  cache->device = reader;
  std::vector<gpu::Allocation> allocations;
  for (const std::string& handle : exported.allocations) {
    const gpu::Allocation mapped = allocations.emplace_back(gpu::import_allocation(handle));
    cache->owners.emplace_back(
        reinterpret_cast<const void*>(mapped.base),
        [mapped, reader](const void*) { gpu::close_import(mapped, reader.index); });
  }
  require(exported.places.size() == cache->spec.planes.size(), "its export lacks planes");
  for (std::size_t plane = 0; plane < exported.places.size(); ++plane) {
    require(exported.places[plane].size() == cache->spec.planes[plane].layers.size(),
            "its export lacks layers");
    std::vector<std::uintptr_t>& bases = cache->bases.emplace_back();
    for (const auto [index, offset] : exported.places[plane]) {
      require(index < allocations.size() &&
                  fits(*cache, plane, bases.size(), offset, allocations[index]),
              "its arrays reach outside its allocations");
      bases.push_back(allocations[index].base + offset);
    }
  }
  return cache;
}

}  // namespace

Export withheld_cache(std::string reason) {
  Export exported;
  exported.obstacle = std::move(reason);
  return exported;
}

Export export_cache(const CachePtr& cache) {
  Export exported;
  try {
    require(cache->device.is_gpu(), "the source's cache is in host memory");
    export_gpu_memory(*cache, exported);
  } catch (const Error& error) {
    exported = withheld_cache(error.what());
  }
  exported.process = this_process();
  exported.cache = cache->id;
  LocalCaches::get().add(cache);
  return exported;
}

Mapping import_cache(const CacheData& described, const Export& exported, Device reader) {
  const Trace trace("map");
  if (exported.process == this_process()) {
    const CachePtr cache = LocalCaches::get().find(exported.cache);
    require(cache != nullptr, "the source's cache is gone");
    require(cache->device == reader, "the source's cache is on ", cache->device,
            " and the destination's on ", reader);
    return {.cache = cache, .owner = nullptr};
  }
  require(exported.obstacle.empty(), exported.obstacle);
  require(reader.is_gpu(), "the destination's cache is in host memory");
  require(exported.gpu == gpu::properties(reader.index).uuid, "the source is on another GPU");
  const CachePtr cache = import_gpu_memory(described, exported, reader);
  return {.cache = cache, .owner = cache};
}

}  // namespace kvferry::detail
