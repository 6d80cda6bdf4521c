// The search behind a lookup: how long a prefix has every cell that the ranks demand. Pure.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "store/index/page.hpp"
#include "store/index/plane_demand.hpp"

namespace kvferry::detail::store {

/// The length, in pages, of the longest prefix of `chain` that meets all demands with parts that
/// are no farther away than `farthest`.
std::size_t longest_hit(std::span<Page* const> chain, std::span<const PlaneDemand> demands,
                        Place farthest = Place::cluster);
/// The same, for only the demands of planes with no state or window.
std::size_t unanchored_prefix(std::span<Page* const> chain, std::span<const PlaneDemand> demands,
                              Place farthest = Place::cluster);

/// A part that is on disk or in the cluster, and not in the pool.
struct AbsentPart {
  Page* page = nullptr;
  Part* part = nullptr;
};

/// The parts that must be read before the hit `prefix` can be restored, in the order of pages.
std::vector<AbsentPart> parts_to_promote(std::span<Page* const> prefix,
                                         std::span<const PlaneDemand> demands);

}  // namespace kvferry::detail::store
