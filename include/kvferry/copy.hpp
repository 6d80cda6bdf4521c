#pragma once

#include <cstdint>
#include <span>

#include "kvferry/cache.hpp"
#include "kvferry/device.hpp"
#include "kvferry/export.hpp"
#include "kvferry/stats.hpp"

namespace kvferry {

enum class CopyMethod : std::uint8_t {
  automatic,  ///< DMA for one fragment or for large ones, otherwise the kernel.
  kernel,     ///< One launch that reads or writes host memory itself.
  dma,        ///< One batch for the GPU's copy engines, which takes no SM.
};

/// How bytes move between pinned host memory and a GPU. `kvferry bench host` measures the sizes.
struct CopyPolicy {
  CopyMethod method = CopyMethod::automatic;
  /// The mean size of fragments from which DMA is chosen, for each direction.
  std::int64_t dma_bytes_to_gpu = 48 << 10;
  std::int64_t dma_bytes_to_host = 128 << 10;
  int max_sms = 4;  ///< The most that the kernel takes.
};

struct CopyOptions {
  CopyPolicy policy{};
  /// A copy between pinned memory and the stream's GPU returns at once, like one within the GPU.
  bool non_blocking = false;
};

/// Fills `destination` from `sources`, or throws before a byte moves. Thread-safe.
///
/// Within one GPU it is one launch on `stream` and returns at once: the arrays must stay alive
/// until the stream has run it. Any other copy is complete on return, and is ordered after
/// `stream`, which belongs to the destination's GPU or else to the first source's.
KVFERRY_API Stats copy(std::span<const Span> sources, const Span& destination, Stream stream = {},
                       const CopyOptions& options = {});

inline Stats copy(const Span& source, const Span& destination, Stream stream = {},
                  const CopyOptions& options = {}) {
  return copy({&source, 1}, destination, stream, options);
}

}  // namespace kvferry
