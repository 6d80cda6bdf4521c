#pragma once

#include <span>

#include "kvferry/cache.hpp"
#include "kvferry/device.hpp"
#include "kvferry/export.hpp"
#include "kvferry/stats.hpp"

namespace kvferry {

/// Fills `destination` from `sources`, or throws before a byte moves. Thread-safe.
///
/// Within one GPU it is one launch on `stream` and returns at once: the arrays must stay alive
/// until the stream has run it. Any other copy is complete on return, and is ordered after
/// `stream`, which belongs to the destination's GPU or else to the first source's.
KVFERRY_API Stats copy(std::span<const Span> sources, const Span& destination, Stream stream = {});

inline Stats copy(const Span& source, const Span& destination, Stream stream = {}) {
  return copy({&source, 1}, destination, stream);
}

}  // namespace kvferry
