// Plans a restore: chooses the part that each cell is read from. Pure.
// The client then turns the extents into addresses, in client/pool_copy_plan.hpp.
#pragma once

#include <span>
#include <vector>

#include "store/index/page.hpp"
#include "store/index/plane_demand.hpp"
#include "store/schema/store_service.hpp"

namespace kvferry::detail::store {

/// Assigns each demanded cell of `tokens` to exactly one part in the pool. Throws a mismatch if the
/// pages of `chain` lack a cell.
std::vector<PartExtent> plan_restore(const PageChain& chain, std::span<const PlaneDemand> demands,
                                     Range tokens);

}  // namespace kvferry::detail::store
