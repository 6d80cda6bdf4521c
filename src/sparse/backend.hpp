// The seam to what runs a hot cache's calls: cpu/backend.cpp, and cuda/launch.cu or, in a build
// without CUDA, cpu/no_launch.cpp.
#pragma once

#include <cstdint>

#include "kvferry/device.hpp"
#include "sparse/hash.hpp"
#include "sparse/work.hpp"

namespace kvferry::detail::sparse {

struct Backend {
  void (*fetch)(const FetchCall&, Device, Stream);
  void (*write)(const WriteCall&, Device, Stream);
  void (*invalidate)(const InvalidateCall&, Device, Stream);
  ProbeSequence probes;
};

Backend cpu_backend(std::uint32_t wanted);
/// Loads the kernels, so that a graph can capture the first call. Throws if the GPU cannot resolve
/// `wanted` indices of a request at once.
Backend gpu_backend(int device, std::uint32_t slots, std::uint32_t wanted);

}  // namespace kvferry::detail::sparse
