#pragma once

#include <span>

#include "copy/segment.hpp"

namespace kvferry::detail::cpu {

/// Copies segments of host memory on the shared pool, and waits.
void run_segments(std::span<const Segment> segments);

}  // namespace kvferry::detail::cpu
