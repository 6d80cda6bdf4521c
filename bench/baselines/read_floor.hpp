#pragma once

#include <cstddef>

#include "kvferry/device.hpp"

namespace kvferry::baselines {

/// Enqueues a kernel that only reads GPU memory, aligned to 16 B: the floor for a top-k's time.
void read_floor(const void* data, std::size_t bytes, Stream stream);

}  // namespace kvferry::baselines
