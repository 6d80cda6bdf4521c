#include "store/index/coverage.hpp"

#include <algorithm>
#include <iterator>
#include <optional>

namespace kvferry::detail::store {
namespace {

bool serves(const Part& part, const PlaneDemand& demand, const RowMask& rows) {
  return part.shape->plane == demand.kind && part.filled.intersects(rows);
}

/// With `only_full_parts`, only those count.
bool covers(const Page* page, const PlaneDemand& demand, const RowMask& rows,
            bool only_full_parts = false) {
  if (rows.empty()) return true;
  if (page == nullptr) return false;
  std::vector<PageRegion> missing{{.cells = demand.cells, .rows = rows}};
  for (const Part& part : page->parts) {
    if (part.shape->plane != demand.kind || (only_full_parts && !part.filled.full())) continue;
    extract_overlap(missing, part.shape->cells, part.filled);
  }
  return missing.empty();
}

Range tokens_of(std::size_t pages, const PlaneDemand& demand) {
  return {.start = 0, .stop = static_cast<std::int64_t>(pages) * demand.page_tokens};
}

/// Leaves anchored planes aside.
std::size_t unanchored_prefix(std::span<Page* const> chain, std::span<const PlaneDemand> demands) {
  // A request's pages mostly have equal parts, so that one check stands for all of them.
  std::optional<std::uint64_t> covering_signature;
  for (std::size_t i = 0; i < chain.size(); ++i) {
    const Page* page = chain[i];
    if (page != nullptr && page->full_parts_signature == covering_signature) continue;
    const auto covered_by_full_parts = [&](const PlaneDemand& demand) {
      return demand.anchored() || covers(page, demand, RowMask::all(demand.page_rows()), true);
    };
    const auto covered = [&](const PlaneDemand& demand) {
      const auto position = static_cast<std::int64_t>(i);
      return demand.anchored() ||
             covers(page, demand, demand.rows(tokens_of(i + 1, demand), position));
    };
    if (page != nullptr && std::ranges::all_of(demands, covered_by_full_parts)) {
      covering_signature = page->full_parts_signature;
    } else if (!std::ranges::all_of(demands, covered)) {
      return i;
    }
  }
  return chain.size();
}

/// If a hit cannot end with `prefix`, a shorter length that it might have; otherwise its own.
std::size_t anchored_prefix(std::span<Page* const> prefix, const PlaneDemand& demand) {
  const Range tokens = tokens_of(prefix.size(), demand);
  const Range pages = demand.pages(tokens);
  for (std::int64_t page = pages.stop; page-- > pages.start;) {
    const auto position = static_cast<std::size_t>(page);
    // Any shorter prefix that still has this page needs at least the same rows of it.
    if (!covers(prefix[position], demand, demand.rows(tokens, page))) return position;
  }
  return prefix.size();
}

bool overlap(const CellRect& a, const CellRect& b) {
  return std::max(a.heads.start, b.heads.start) < std::min(a.heads.stop, b.heads.stop) &&
         std::ranges::any_of(
             a.layers, [&](int id) { return std::ranges::binary_search(b.layers, id); });
}

/// Builds one plane's extents, page after page.
class PlaneExtentBuilder {
 public:
  PlaneExtentBuilder(const PlaneDemand& demand, std::uint32_t plane,
                     std::vector<PartExtent>& extents)
      : demand_(&demand), plane_(plane), extents_(&extents) {}

  void add(const Page* page, std::int64_t position, const RowMask& rows) {
    parts_.clear();
    if (page != nullptr && !rows.empty()) {
      for (const Part& part : page->parts) {
        if (part.slot && serves(part, *demand_, rows)) parts_.push_back(&part);
      }
    }
    // Pages that have equal parts, in whatever order they got them, continue the same extents.
    std::ranges::sort(parts_, {}, [](const Part* part) { return part->shape->tag; });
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
  void start_extents(std::int64_t position, const RowMask& rows) {
    shapes_.clear();
    std::vector<PageRegion> missing{{.cells = demand_->cells, .rows = rows}};
    for (const Part* part : parts_) {
      for (PageRegion& region : extract_overlap(missing, part->shape->cells, part->filled)) {
        open_extents_.emplace_back(shapes_.size(), extents_->size());
        extents_->push_back({.plane = plane_,
                             .stored = part->shape->cells,
                             .copied = std::move(region.cells),
                             .first_page = position});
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
  std::vector<const Part*> parts_;
  bool all_filled_ = false;               ///< Each of those has all the rows.
  std::vector<const PartShape*> shapes_;  ///< Of the parts that `open_extents_` was made for.
  std::vector<std::pair<std::size_t, std::size_t>> open_extents_;  ///< A part, and its extent.
};

}  // namespace

std::size_t longest_hit(std::span<Page* const> chain, std::span<const PlaneDemand> demands) {
  chain = chain.first(unanchored_prefix(chain, demands));
  for (std::size_t before = chain.size() + 1; chain.size() < before;) {
    before = chain.size();
    for (const PlaneDemand& demand : demands) {
      if (demand.anchored()) chain = chain.first(anchored_prefix(chain, demand));
    }
  }
  // A context-parallel rank may need nothing of the first pages, but that alone is no hit.
  return std::ranges::count(chain, nullptr) == std::ssize(chain) ? 0 : chain.size();
}

std::vector<std::pair<std::size_t, Part*>> parts_to_promote(std::span<Page* const> prefix,
                                                            std::span<const PlaneDemand> demands) {
  std::vector<std::pair<std::size_t, Part*>> absent;
  for (std::size_t i = 0; i < prefix.size(); ++i) {
    if (prefix[i] == nullptr || prefix[i]->tier_only_parts == 0) continue;
    for (Part& part : prefix[i]->parts) {
      const auto is_demanded = [&](const PlaneDemand& demand) {
        if (part.shape->plane != demand.kind) return false;
        const RowMask rows =
            demand.rows(tokens_of(prefix.size(), demand), static_cast<std::int64_t>(i));
        return serves(part, demand, rows) && overlap(demand.cells, part.shape->cells);
      };
      if (!part.slot && std::ranges::any_of(demands, is_demanded)) absent.emplace_back(i, &part);
    }
  }
  return absent;
}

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
