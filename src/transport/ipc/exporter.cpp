#include "transport/ipc/exporter.hpp"

#include <iterator>

#include "runtime/require.hpp"
#include "transport/ipc/process_identity.hpp"

namespace kvferry::detail {
namespace {

struct Found {
  std::size_t bytes = 0;
  bool segment = false;
  Place place{};
};

/// The allocations and segments that a cache's arrays lie in, by address.
std::map<std::uintptr_t, Found> survey(const CacheData& cache) {
  std::map<std::uintptr_t, Found> found;
  for (std::size_t plane = 0; plane < cache.bases.size(); ++plane) {
    for (std::size_t layer = 0; layer < cache.bases[plane].size(); ++layer) {
      const Range bytes = footprint(cache.spec.planes[plane], cache.layouts[plane], layer);
      const std::uintptr_t start =
          cache.bases[plane][layer] + static_cast<std::uintptr_t>(bytes.start);
      const std::uintptr_t stop = start + static_cast<std::uintptr_t>(bytes.size());
      for (std::uintptr_t at = start; at < stop;) {
        const gpu::Allocation allocation = gpu::allocation_of(at);
        const auto [entry, fresh] =
            found.emplace(allocation.base, Found{.bytes = allocation.bytes});
        if (fresh) entry->second.segment = gpu::is_segment(allocation.base);
        const bool first = at == start;
        at = allocation.base + allocation.bytes;
        require(entry->second.segment || (first && at >= stop),
                "an array reaches over several allocations");
      }
    }
  }
  return found;
}

void export_gpu_memory(const CacheData& cache, Export& exported,
                       std::vector<gpu::Allocation>& segments) {
  const gpu::DeviceScope scope(cache.device.index);
  exported.gpu = gpu::properties(cache.device.index).uuid;
  std::map<std::uintptr_t, Found> found = survey(cache);
  std::uintptr_t start = 0;     // Of the memory in hand.
  std::uintptr_t joins_at = 0;  // Where a segment would continue it.
  for (auto& [base, each] : found) {
    const gpu::Allocation allocation{.base = base, .bytes = each.bytes};
    if (!each.segment) {
      exported.memories.push_back({.handle = gpu::export_allocation(allocation)});
      start = base;
    } else if (base != joins_at) {
      gpu::export_segment(allocation);  // Not every allocator permits it.
      exported.memories.emplace_back();
      start = base;
    }
    if (each.segment) {
      exported.memories.back().segments.push_back(each.bytes);
      segments.push_back(allocation);
    }
    joins_at = each.segment ? base + each.bytes : 0;
    each.place = {.memory = static_cast<std::uint32_t>(exported.memories.size() - 1),
                  .offset = base - start};
  }
  for (const std::vector<std::uintptr_t>& bases : cache.bases) {
    std::vector<Place>& places = exported.places.emplace_back();
    for (const std::uintptr_t base : bases) {
      const auto& [own_base, own] = *std::prev(found.upper_bound(base));
      places.push_back({.memory = own.place.memory, .offset = own.place.offset + base - own_base});
    }
  }
}

Export withheld(std::string reason) {
  Export exported;
  exported.obstacle = std::move(reason);
  return exported;
}

}  // namespace

std::shared_ptr<const Export> Exporter::export_of(const CachePtr& cache) {
  if (const auto known = exports_.find(cache->id); known != exports_.end())
    return known->second.exported;
  Exported fresh{.cache = cache, .exported = {}, .segments = {}};
  fresh.exported = std::make_shared<Export>(share_ ? make_export(cache, fresh.segments)
                                                   : withheld("the source's path is \"staged\""));
  const std::scoped_lock lock(mutex_);
  std::erase_if(exports_, [](const auto& entry) { return entry.second.cache.expired(); });
  return (exports_[cache->id] = std::move(fresh)).exported;
}

Export Exporter::make_export(const CachePtr& cache, std::vector<gpu::Allocation>& segments) {
  Export exported;
  try {
    require(cache->device.is_gpu(), "the source's cache is in host memory");
    export_gpu_memory(*cache, exported, segments);
    if (!segments.empty()) {
      if (!fd_server_) fd_server_.emplace(std::bind_front(&Exporter::supply, this));
      exported.fd_server = fd_server_->name();
    }
  } catch (const Error& error) {
    exported = withheld(error.what());
    segments.clear();
  }
  exported.process = this_process();
  exported.host = this_host();
  exported.cache = cache->id;
  add_local_cache(cache);
  return exported;
}

UniqueFd Exporter::supply(std::uint64_t cache, std::uint64_t segment) {
  const std::scoped_lock lock(mutex_);
  const auto known = exports_.find(cache);
  const CachePtr alive = known == exports_.end() ? nullptr : known->second.cache.lock();
  require(alive != nullptr && segment < known->second.segments.size(),
          "the source's cache is gone");
  const gpu::DeviceScope scope(alive->device.index);
  return gpu::export_segment(known->second.segments[segment]);
}

}  // namespace kvferry::detail
