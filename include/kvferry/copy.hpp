// Copies between spans within one process.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "kvferry/cache.hpp"
#include "kvferry/device.hpp"
#include "kvferry/export.hpp"
#include "kvferry/stats.hpp"

namespace kvferry {

enum class CopyMethod : std::uint8_t {
  automatic,  ///< DMA for one fragment or for large ones, otherwise the kernel.
  kernel,     ///< One kernel launch that reads or writes host memory directly.
  dma,        ///< One batch for the GPU's copy engines; uses no SM.
};

/// Chooses how bytes move between pinned host memory and a GPU. `kvferry bench host` measures the
/// best thresholds for a machine.
struct CopyPolicy {
  CopyMethod method = CopyMethod::automatic;
  /// For each direction, the mean fragment size at and above which DMA is chosen.
  std::int64_t dma_bytes_to_gpu = 48 << 10;
  std::int64_t dma_bytes_to_host = 128 << 10;
  int max_sms = 4;                       ///< The most SMs that the kernel may occupy.
  std::optional<int> max_sms_to_host{};  ///< Replaces `max_sms` for copies to the host.
};

struct CopyOptions {
  CopyPolicy policy{};
  /// If set, a copy between pinned memory and the stream's GPU returns at once, as a copy within
  /// the GPU does.
  bool non_blocking = false;
};

/// Fills `destination` from `sources`, or throws before a byte moves. Thread-safe.
///
/// A copy within one GPU is one launch on `stream` and returns at once: the arrays must stay alive
/// until the stream has run the copy. Any other copy is ordered after `stream` and is complete on
/// return. `stream` belongs to the destination's GPU, or else to the GPU of the first source that
/// is on one.
KVFERRY_API Stats copy(std::span<const Span> sources, const Span& destination, Stream stream = {},
                       const CopyOptions& options = {});

inline Stats copy(const Span& source, const Span& destination, Stream stream = {},
                  const CopyOptions& options = {}) {
  return copy({&source, 1}, destination, stream, options);
}

}  // namespace kvferry
