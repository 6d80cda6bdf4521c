// The two ways in which a GPU copies segments. Call them within its scope.
#pragma once

#include <cstdint>
#include <span>

#include "copy/segment.hpp"
#include "kvferry/device.hpp"

namespace kvferry::detail {

/// How many of `most` SMs a kernel can keep busy with `bytes`.
unsigned sms_for(std::uint64_t bytes, int most, int gpu);

/// One launch of `blocks` blocks, each of which fills an SM.
void enqueue_kernel(std::span<const Segment> segments, unsigned blocks, int gpu, Stream stream);
/// One batch. No segment may run from one allocation or registration into another.
void enqueue_dma(std::span<const Segment> segments, int gpu, Stream stream);

}  // namespace kvferry::detail
