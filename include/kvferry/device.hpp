// Devices and streams, without vendor types.
#pragma once

#include <cstdint>

#include "kvferry/export.hpp"

namespace kvferry {

/// Where memory lives. Pinned host memory counts as CPU memory.
struct Device {
  enum class Kind : std::uint8_t { cpu, gpu };

  Kind kind = Kind::cpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device gpu(int index = 0) { return {.kind = Kind::gpu, .index = index}; }

  [[nodiscard]] constexpr bool is_gpu() const { return kind == Kind::gpu; }
  bool operator==(const Device&) const = default;
};

/// A GPU stream that the caller owns: `Stream{cuda_stream}`. A null handle means the default
/// stream, except that work on host memory alone then waits for no stream. To order such work after
/// the default stream, pass `cudaStreamLegacy`.
struct Stream {
  void* handle = nullptr;
};

/// The number of GPUs that this process can use: 0 without a driver, and in a build without CUDA.
KVFERRY_API int gpu_count() noexcept;

}  // namespace kvferry
