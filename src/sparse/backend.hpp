// The interface to the code that runs a hot cache's calls: cpu/backend.cpp for the CPU, and
// cuda/launch.cu for a GPU (or cpu/no_launch.cpp in a build without CUDA).
#pragma once

#include <cstdint>

#include "kvferry/device.hpp"
#include "sparse/calls.hpp"
#include "sparse/probe_sequence.hpp"

namespace kvferry::detail::sparse {

struct Backend {
  void (*fetch)(const FetchCall&, Device, Stream);
  void (*write)(const WriteCall&, Device, Stream);
  void (*invalidate)(const InvalidateCall&, Device, Stream);
  ProbeSequence probes;
};

/// `wanted` is k * next_n, the most indices that one request has in a fetch.
Backend cpu_backend(std::uint32_t wanted);
/// Loads the kernels, so that a graph can capture the first call. Throws if the GPU has too little
/// shared memory to resolve a request's `wanted` indices.
Backend gpu_backend(int device, std::uint32_t slots, std::uint32_t wanted);

}  // namespace kvferry::detail::sparse
