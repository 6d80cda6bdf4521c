#pragma once

#include <cstddef>

#include "kvferry/device.hpp"

namespace kvferry::baselines {

/// Enqueues a kernel that only reads `data`, which is GPU memory aligned to 16 B. Its time is a
/// lower bound for a top-k's.
void read_floor(const void* data, std::size_t bytes, Stream stream);

}  // namespace kvferry::baselines
