#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "kvferry/cache.hpp"
#include "kvferry/export.hpp"

namespace kvferry {

/// Describes what a copy would do. For display only: `copy` and `Agent` make their own plans.
struct PlanSummary {
  std::uint64_t bytes = 0;                  ///< The size of the payload.
  std::vector<std::uint64_t> source_bytes;  ///< Each source's share of the payload.
  std::uint64_t plan_bytes = 0;             ///< The size of the plan itself.
  std::string text;                         ///< A line for each box of cells and its source.
};

/// Elects a source for each cell of `destination`, and throws where `copy` would. Touches no
/// cache memory.
KVFERRY_API PlanSummary plan(std::span<const Span> sources, const Span& destination);

}  // namespace kvferry
