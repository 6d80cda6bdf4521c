// How agents tell that they share a process or a host.
#pragma once

#include <cstdint>
#include <string>

#include "layout/cache_data.hpp"

namespace kvferry::detail {

std::uint64_t random_token();
/// Never 0.
std::uint64_t this_process();
/// Empty if the system does not tell.
const std::string& this_host();

/// The caches that this process exports, since CUDA will not open a process's own handles.
void add_local_cache(const CachePtr& cache);
CachePtr find_local_cache(std::uint64_t id);

}  // namespace kvferry::detail
