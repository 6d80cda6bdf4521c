#pragma once

#include <cstddef>

#include "kvferry/device.hpp"

namespace kvferry::baselines {

/// Which way of reading is fastest depends on the size and on the GPU.
struct ReadStyle {
  /// Only as many blocks as the GPU holds at once, each of which reads many tiles.
  bool resident = false;
  /// The loads tell the caches that nothing is read twice.
  bool streaming = false;
  /// The kernel is set up while the previous one ends, as a top-k is.
  bool overlap = false;
};

/// Enqueues a kernel that only reads `data`, which is memory of GPU 0 aligned to 16 B. Its best
/// time over all styles is a lower bound for a top-k's.
void read_floor(const void* data, std::size_t bytes, Stream stream, ReadStyle style = {});

}  // namespace kvferry::baselines
