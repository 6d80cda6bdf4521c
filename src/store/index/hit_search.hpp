// The search behind a lookup: how long a prefix has every cell that the ranks demand. Pure.
#pragma once

#include <cstddef>
#include <span>
#include <utility>
#include <vector>

#include "store/index/page.hpp"
#include "store/index/plane_demand.hpp"

namespace kvferry::detail::store {

/// The length, in pages, of the longest prefix of `chain` that meets all demands. Parts count
/// whether they are in the pool or only in the tier.
std::size_t longest_hit(std::span<Page* const> chain, std::span<const PlaneDemand> demands);

/// The parts that the hit `prefix` needs and only the tier has, each with its page's position.
std::vector<std::pair<std::size_t, Part*>> parts_to_promote(std::span<Page* const> prefix,
                                                            std::span<const PlaneDemand> demands);

}  // namespace kvferry::detail::store
