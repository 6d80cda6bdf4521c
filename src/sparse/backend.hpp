// The interface to the code that runs a hot cache's calls: cpu/backend.cpp for the CPU, and
// cuda/launch.cu for a GPU (or cpu/no_launch.cpp in a build without CUDA).
#pragma once

#include <cstddef>
#include <cstdint>

#include "kvferry/device.hpp"
#include "sparse/calls.hpp"

namespace kvferry::detail::sparse {

struct Backend {
  void (*fetch)(const FetchCall&, Device, Stream);
  void (*write)(const WriteCall&, Device, Stream);
  void (*invalidate)(const InvalidateCall&, Device, Stream);
};

Backend cpu_backend();
/// Loads the kernels, so that a graph can capture the first call. Throws if the GPU has too little
/// shared memory to resolve a request's `wanted` indices, which are k * next_n. With
/// `shared_limit`, a test acts out a smaller GPU.
Backend gpu_backend(int device, std::uint32_t slots, std::uint32_t wanted,
                    std::size_t shared_limit = SIZE_MAX);

}  // namespace kvferry::detail::sparse
