#include "store/index/plane_demand.hpp"

namespace kvferry::detail::store {

Range PlaneDemand::pages(Range tokens) const {
  if (spec->state) {
    const std::int64_t stop = tokens.stop / page_tokens;
    if (stop == 0 || tokens.stop % page_tokens != 0) return {};
    return {.start = stop - 1, .stop = stop};
  }
  const Range moved = moved_rows(*spec, tokens);
  if (moved.size() == 0) return {};
  return {.start = moved.start / page_rows(), .stop = (moved.stop - 1) / page_rows() + 1};
}

RowMask PlaneDemand::rows(Range tokens, std::int64_t page) const {
  if (!contains(pages(tokens), {.start = page, .stop = page + 1})) return {};
  const Range moved = moved_rows(*spec, tokens);
  const std::int64_t first = page * page_rows();
  if (spec->state ||
      (!row_shard.sharded() && contains(moved, {.start = first, .stop = first + page_rows()}))) {
    return RowMask::all(page_rows());
  }
  return RowMask::where(page_rows(), [&](std::int64_t row) {
    row += first;
    return row >= moved.start && row < moved.stop && row_shard.holds(row);
  });
}

std::vector<PlaneDemand> demands_of(std::span<const CacheSpec> specs, const Interner& interner) {
  std::vector<PlaneDemand> demands;
  for (const CacheSpec& spec : specs) {
    for (const PlaneSpec& plane : spec.planes) {
      demands.push_back({.spec = &plane,
                         .kind = interner.find(PlaneKind::of(plane)),
                         .cells = CellRect::of(plane),
                         .row_shard = RowShard::of(spec.token_shard, plane),
                         .page_tokens = interner.page_tokens()});
    }
  }
  return demands;
}

}  // namespace kvferry::detail::store
