#include "store/index/hit_search.hpp"

#include <algorithm>
#include <iterator>
#include <optional>

#include "store/schema/page_region.hpp"

namespace kvferry::detail::store {
namespace {

/// Whether the page has `rows` of all the demand's cells. With `only_full_parts`, parts that are
/// partly filled do not count.
bool covers(const Page* page, const PlaneDemand& demand, const RowMask& rows, Place farthest,
            bool only_full_parts = false) {
  if (rows.empty()) return true;
  if (page == nullptr) return false;
  std::vector<PageRegion> missing{{.cells = demand.cells, .rows = rows}};
  for (const Part& part : page->parts.near(demand.cells)) {
    if (part.shape->plane != demand.kind || (only_full_parts && !part.filled.full())) continue;
    if (part.place() > farthest) continue;
    extract_overlap(missing, part.shape->cells, part.filled);
  }
  return missing.empty();
}

Range tokens_of(std::size_t pages, const PlaneDemand& demand) {
  return {.start = 0, .stop = static_cast<std::int64_t>(pages) * demand.page_tokens};
}

/// Returns the length of `prefix` if a hit that ends there meets the anchored demand. Otherwise
/// returns the next shorter length that is worth trying.
std::size_t anchored_prefix(std::span<Page* const> prefix, const PlaneDemand& demand,
                            Place farthest) {
  const Range tokens = tokens_of(prefix.size(), demand);
  const Range pages = demand.pages(tokens);
  for (std::int64_t page = pages.stop; page-- > pages.start;) {
    const auto position = static_cast<std::size_t>(page);
    // Skip all lengths that include this page: each would need at least the same rows of it.
    if (!covers(prefix[position], demand, demand.rows(tokens, page), farthest)) return position;
  }
  return prefix.size();
}

/// Adds the parts that `page` lacks in the pool to meet the demand. Parts may overlap, above all
/// those in the cluster, so each is taken only if it has cells that are still missing.
void add_absent_parts(Page& page, const PlaneDemand& demand, const RowMask& rows,
                      std::vector<AbsentPart>& absent, std::size_t first_of_page) {
  std::vector<PageRegion> missing{{.cells = demand.cells, .rows = rows}};
  const auto is_taken = [&](const Part& part) {
    return std::ranges::count(std::span(absent).subspan(first_of_page), &part, &AbsentPart::part) >
           0;
  };
  for (const Place place : {Place::pool, Place::disk, Place::cluster}) {
    for (Part& part : page.parts.near(demand.cells)) {
      if (missing.empty()) return;
      if (part.shape->plane != demand.kind || part.place() != place) continue;
      const bool is_needed = !extract_overlap(missing, part.shape->cells, part.filled).empty();
      if (is_needed && place != Place::pool && !is_taken(part))
        absent.push_back({.page = &page, .part = &part});
    }
  }
}

}  // namespace

std::size_t unanchored_prefix(std::span<Page* const> chain, std::span<const PlaneDemand> demands,
                              Place farthest) {
  // A request's pages mostly have equal parts. Once a page's full parts meet all demands, any page
  // with the same signature needs no check.
  std::optional<std::uint64_t> covering_signature;
  for (std::size_t i = 0; i < chain.size(); ++i) {
    const Page* page = chain[i];
    const bool all_parts_count =
        page != nullptr && (farthest == Place::cluster || page->absent_parts == 0 ||
                            (farthest == Place::disk && page->cluster_only_parts == 0));
    if (all_parts_count && page->full_parts_signature == covering_signature) continue;
    const auto covered_by_full_parts = [&](const PlaneDemand& demand) {
      return demand.anchored() ||
             covers(page, demand, RowMask::all(demand.page_rows()), farthest, true);
    };
    const auto covered = [&](const PlaneDemand& demand) {
      const auto position = static_cast<std::int64_t>(i);
      return demand.anchored() ||
             covers(page, demand, demand.rows(tokens_of(i + 1, demand), position), farthest);
    };
    if (all_parts_count && std::ranges::all_of(demands, covered_by_full_parts)) {
      covering_signature = page->full_parts_signature;
    } else if (!std::ranges::all_of(demands, covered)) {
      return i;
    }
  }
  return chain.size();
}

std::size_t longest_hit(std::span<Page* const> chain, std::span<const PlaneDemand> demands,
                        Place farthest) {
  chain = chain.first(unanchored_prefix(chain, demands, farthest));
  // Shortening the hit for one anchored plane may break another, so repeat until none shortens it.
  for (std::size_t before = chain.size() + 1; chain.size() < before;) {
    before = chain.size();
    for (const PlaneDemand& demand : demands) {
      if (demand.anchored()) chain = chain.first(anchored_prefix(chain, demand, farthest));
    }
  }
  // A context-parallel rank may need no row of the first pages, but missing pages alone are no hit.
  return std::ranges::count(chain, nullptr) == std::ssize(chain) ? 0 : chain.size();
}

std::vector<AbsentPart> parts_to_promote(std::span<Page* const> prefix,
                                         std::span<const PlaneDemand> demands) {
  std::vector<AbsentPart> absent;
  for (Page* page : prefix) {
    if (page == nullptr || page->absent_parts == 0) continue;
    const std::size_t first_of_page = absent.size();
    for (const PlaneDemand& demand : demands) {
      const RowMask rows = demand.rows(tokens_of(prefix.size(), demand), page->position);
      if (!rows.empty()) add_absent_parts(*page, demand, rows, absent, first_of_page);
    }
  }
  return absent;
}

}  // namespace kvferry::detail::store
