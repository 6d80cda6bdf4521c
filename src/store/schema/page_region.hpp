// Set arithmetic on the cells of one page: what is filled, what a put may write, what is missing.
//
// The layout describes regions too, as a Box with a RowSet (layout/election.hpp). The store cannot
// keep its pages' contents in that form:
//
//   - A RowSet is one periodic pattern, which suits a rank's share. The filled rows of a part are
//     the union of any number of puts, with any token ranges and any context-parallel layouts, less
//     the puts that failed. That is an arbitrary set, and the disk format stores it row by row.
//   - Election never subtracts or joins boxes. It cuts a destination once, from live spans. The
//     index does both on each put, and a lookup needs "are all rows filled?" in constant time.
//
// Everything else is the layout's. PlaneDemand gets a rank's rows from RowShard and moved_rows, and
// client/pool_copy_plan.cpp converts regions to boxes, so the same planner makes every copy.
#pragma once

#include <algorithm>
#include <vector>

#include "store/schema/cells.hpp"
#include "store/schema/row_mask.hpp"

namespace kvferry::detail::store {

/// The values that are in both ranges. If there are none, the result's size is 0 or less.
inline Range intersect_ranges(Range a, Range b) {
  return {.start = std::max(a.start, b.start), .stop = std::min(a.stop, b.stop)};
}

/// Whether some head of some layer is in both rectangles.
bool rects_overlap(const CellRect& a, const CellRect& b);

/// Some rows of some heads of some layers, within one page.
struct PageRegion {
  CellRect cells;
  RowMask rows;
};

/// Removes `rows` of `cells` from the disjoint regions in `remaining`, and returns what was
/// removed. The result and the new `remaining` are both disjoint.
std::vector<PageRegion> extract_overlap(std::vector<PageRegion>& remaining, const CellRect& cells,
                                        const RowMask& rows);

}  // namespace kvferry::detail::store
