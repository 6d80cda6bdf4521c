#include "store/index/restore_plan.hpp"

#include <algorithm>
#include <utility>

#include "store/schema/page_region.hpp"

namespace kvferry::detail::store {
namespace {

/// Builds one plane's extents, page after page. A page whose parts match the previous page's only
/// adds its slots to the open extents, which keeps the plan short.
class PlaneExtentBuilder {
 public:
  PlaneExtentBuilder(const PlaneDemand& demand, std::uint32_t plane,
                     std::vector<PartExtent>& extents)
      : demand_(&demand), plane_(plane), extents_(&extents) {}

  void add(const Page* page, std::int64_t position, const RowMask& rows) {
    parts_.clear();
    if (page != nullptr && !rows.empty()) {
      for (const Part& part : page->parts.near(demand_->cells)) {
        if (part.slot && part.shape->plane == demand_->kind && part.filled.intersects(rows)) {
          parts_.push_back(&part);
        }
      }
    }
    // Sort, so that pages with equal parts match whatever the order in which the parts were put.
    std::ranges::sort(parts_, {}, [](const Part* part) {
      return std::pair(part->shape->cells.layers.front(), part->shape->tag);
    });
    const bool all_filled =
        std::ranges::all_of(parts_, [&](const Part* part) { return part->filled.covers(rows); });
    const bool was_all_filled = std::exchange(all_filled_, all_filled);
    if (open_extents_.empty() || !all_filled || !was_all_filled ||
        !std::ranges::equal(parts_, shapes_, {}, &Part::shape)) {
      open_extents_.clear();
      if (!rows.empty()) start_extents(position, rows);
    }
    for (const auto& [part, extent] : open_extents_)
      (*extents_)[extent].slots.push_back(*parts_[part]->slot);
  }

 private:
  /// Takes each demanded cell from the first of `parts_` that has it.
  void start_extents(std::int64_t position, const RowMask& rows) {
    shapes_.clear();
    std::vector<PageRegion> missing{{.cells = demand_->cells, .rows = rows}};
    for (const Part* part : parts_) {
      for (PageRegion& region : extract_overlap(missing, part->shape->cells, part->filled)) {
        open_extents_.emplace_back(shapes_.size(), extents_->size());
        extents_->push_back({.plane = plane_,
                             .stored = part->shape->cells,
                             .copied = std::move(region.cells),
                             .first_page = position,
                             .packed = part->shape->packed.has_value()});
        if (region.rows.count() < rows.count()) extents_->back().rows = region.rows.ranges();
      }
      shapes_.push_back(part->shape);
    }
    if (missing.empty()) return;
    fail(ErrorCode::mismatch, "the hit lacks plane '", demand_->spec->name, "', layer ",
         missing[0].cells.layers[0], ", head ", missing[0].cells.heads.start, " in page ", position,
         demand_->anchored() ? "; with state or a window, restore up to the hit's end, and" : ";",
         " look up with the spec of every cache that restores");
  }

  const PlaneDemand* demand_;
  std::uint32_t plane_;
  std::vector<PartExtent>* extents_;
  std::vector<const Part*> parts_;        ///< The current page's parts that have demanded rows.
  bool all_filled_ = false;               ///< Each of `parts_` has all the demanded rows.
  std::vector<const PartShape*> shapes_;  ///< Of the parts that `open_extents_` was made for.
  /// The extents that the next page may continue: an index into `parts_`, and one into `extents_`.
  std::vector<std::pair<std::size_t, std::size_t>> open_extents_;
};

}  // namespace

std::vector<PartExtent> plan_restore(const PageChain& chain, std::span<const PlaneDemand> demands,
                                     Range tokens) {
  std::vector<PartExtent> extents;
  for (std::uint32_t plane = 0; plane < demands.size(); ++plane) {
    const PlaneDemand& demand = demands[plane];
    const Range pages = demand.pages(tokens);
    require_match(!demand.spec->state || pages.size() == 1, "plane '", demand.spec->name,
                  "': state is stored as of a page's end, but the tokens stop at ", tokens.stop);
    PlaneExtentBuilder builder(demand, plane, extents);
    for (std::int64_t page = pages.start; page < pages.stop; ++page) {
      builder.add(chain[static_cast<std::size_t>(page)], page, demand.rows(tokens, page));
    }
  }
  return extents;
}

}  // namespace kvferry::detail::store
