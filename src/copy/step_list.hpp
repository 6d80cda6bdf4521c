#pragma once

#include <cstdint>

#include "layout/piece.hpp"
#include "runtime/progress.hpp"

namespace kvferry::detail {

/// The steps that one kernel runs in order. `steps` and `tile_counter` are in device memory, and
/// the counter must start at 0.
struct StepList {
  PlanStep* steps = nullptr;
  std::uint32_t count = 0;
  std::uint32_t* tile_counter = nullptr;
  LayerSignal signal;
};

}  // namespace kvferry::detail
