// How agents tell that they share a process or a host.
#pragma once

#include <cstdint>
#include <string>

#include "layout/cache_data.hpp"

namespace kvferry::detail {

std::uint64_t random_token();
/// A random id that differs in each process, and is never 0.
std::uint64_t this_process();
/// The kernel's boot id, or empty if that cannot be read.
const std::string& this_host();

/// A registry of the caches that this process exports. Agents of one process find each other's
/// caches here, because CUDA will not open a process's own IPC handles.
void add_local_cache(const CachePtr& cache);
CachePtr find_local_cache(std::uint64_t id);

}  // namespace kvferry::detail
