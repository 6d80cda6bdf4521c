// Which pages have the cells that ranks need, and in which parts. Pure.
#pragma once

#include <span>
#include <utility>
#include <vector>

#include "store/index/page.hpp"
#include "store/index/plane_demand.hpp"
#include "store/schema/store_service.hpp"

namespace kvferry::detail::store {

/// The longest prefix of `chain`, in pages, that has all that is needed, in the pool or the tier.
std::size_t longest_hit(std::span<Page* const> chain, std::span<const PlaneDemand> demands);

/// The parts that such a prefix needs and only the tier has, each with its page's position.
std::vector<std::pair<std::size_t, Part*>> parts_to_promote(std::span<Page* const> prefix,
                                                            std::span<const PlaneDemand> demands);

/// Gives each needed cell one part in the pool, or throws a mismatch.
std::vector<PartExtent> plan_restore(const PageChain& chain, std::span<const PlaneDemand> demands,
                                     Range tokens);

}  // namespace kvferry::detail::store
