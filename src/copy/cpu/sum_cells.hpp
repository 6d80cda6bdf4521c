#pragma once

#include <cstdint>

#include "layout/plan.hpp"

namespace kvferry::detail::cpu {

/// The checksum of the cells that a gather would read in `chunk`, or a scatter has written.
std::uint64_t sum_cells(const Plan& plan, Chunk chunk);

}  // namespace kvferry::detail::cpu
