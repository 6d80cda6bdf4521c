#include "transport/ipc/exporter.hpp"

#include <iterator>

#include "runtime/require.hpp"
#include "transport/ipc/process_identity.hpp"

namespace kvferry::detail {
namespace {

struct CacheAllocation {
  std::size_t bytes = 0;
  bool segment = false;
  LayerLocation location{};
};

/// The allocations and segments that a cache's arrays lie in, by address.
std::map<std::uintptr_t, CacheAllocation> find_allocations(const CacheData& cache) {
  std::map<std::uintptr_t, CacheAllocation> found;
  for (std::size_t plane = 0; plane < cache.bases.size(); ++plane) {
    for (std::size_t layer = 0; layer < cache.bases[plane].size(); ++layer) {
      const Range bytes = footprint(cache.spec.planes[plane], cache.layouts[plane], layer);
      const std::uintptr_t start =
          cache.bases[plane][layer] + static_cast<std::uintptr_t>(bytes.start);
      const std::uintptr_t stop = start + static_cast<std::uintptr_t>(bytes.size());
      for (std::uintptr_t at = start; at < stop;) {
        const gpu::Allocation allocation = gpu::allocation_of(at);
        const auto [entry, fresh] =
            found.emplace(allocation.base, CacheAllocation{.bytes = allocation.bytes});
        if (fresh) entry->second.segment = gpu::is_vmm_segment(allocation.base);
        const bool first = at == start;
        at = allocation.base + allocation.bytes;
        require(entry->second.segment || (first && at >= stop),
                "an array reaches over several allocations");
      }
    }
  }
  return found;
}

void export_gpu_memory(const CacheData& cache, CacheExport& exported,
                       std::vector<gpu::Allocation>& segments) {
  const gpu::DeviceScope scope(cache.device.index);
  exported.gpu = gpu::properties(cache.device.index).uuid;
  std::map<std::uintptr_t, CacheAllocation> found = find_allocations(cache);
  std::uintptr_t start = 0;     // The base of the last entry of `exported.memories`.
  std::uintptr_t joins_at = 0;  // A segment at this address extends that entry.
  for (auto& [base, each] : found) {
    const gpu::Allocation allocation{.base = base, .bytes = each.bytes};
    if (!each.segment) {
      exported.memories.push_back({.handle = gpu::export_allocation(allocation)});
      start = base;
    } else if (base != joins_at) {
      gpu::export_vmm_segment(allocation);  // Throws if the allocator forbids exports.
      exported.memories.emplace_back();
      start = base;
    }
    if (each.segment) {
      exported.memories.back().segments.push_back(each.bytes);
      segments.push_back(allocation);
    }
    joins_at = each.segment ? base + each.bytes : 0;
    each.location = {.memory = static_cast<std::uint32_t>(exported.memories.size() - 1),
                     .offset = base - start};
  }
  for (const std::vector<std::uintptr_t>& bases : cache.bases) {
    std::vector<LayerLocation>& locations = exported.locations.emplace_back();
    for (const std::uintptr_t base : bases) {
      const auto& [own_base, own] = *std::prev(found.upper_bound(base));
      locations.push_back(
          {.memory = own.location.memory, .offset = own.location.offset + base - own_base});
    }
  }
}

CacheExport refused_export(std::string reason) {
  CacheExport exported;
  exported.refusal = std::move(reason);
  return exported;
}

}  // namespace

std::shared_ptr<const CacheExport> Exporter::export_of(const CachePtr& cache) {
  if (const auto known = exports_.find(cache->id); known != exports_.end())
    return known->second.exported;
  ExportEntry fresh{.cache = cache, .exported = {}, .segments = {}};
  fresh.exported =
      std::make_shared<CacheExport>(share_ ? make_export(cache, fresh.segments)
                                           : refused_export("the source's path is \"staged\""));
  const std::scoped_lock lock(mutex_);
  std::erase_if(exports_, [](const auto& entry) { return entry.second.cache.expired(); });
  return (exports_[cache->id] = std::move(fresh)).exported;
}

CacheExport Exporter::make_export(const CachePtr& cache, std::vector<gpu::Allocation>& segments) {
  CacheExport exported;
  try {
    require(cache->device.is_gpu(), "the source's cache is in host memory");
    export_gpu_memory(*cache, exported, segments);
    if (!segments.empty()) {
      if (!fd_server_) fd_server_.emplace(std::bind_front(&Exporter::open_segment, this));
      exported.fd_server = fd_server_->name();
    }
  } catch (const Error& error) {
    exported = refused_export(error.what());
    segments.clear();
  }
  exported.process = this_process();
  exported.host = this_host();
  exported.cache = cache->id;
  add_local_cache(cache);
  return exported;
}

UniqueFd Exporter::open_segment(std::uint64_t cache, std::uint64_t segment) {
  const std::scoped_lock lock(mutex_);
  const auto known = exports_.find(cache);
  const CachePtr alive = known == exports_.end() ? nullptr : known->second.cache.lock();
  require(alive != nullptr && segment < known->second.segments.size(),
          "the source's cache is gone");
  const gpu::DeviceScope scope(alive->device.index);
  return gpu::export_vmm_segment(known->second.segments[segment]);
}

}  // namespace kvferry::detail
