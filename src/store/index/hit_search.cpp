#include "store/index/hit_search.hpp"

#include <algorithm>
#include <iterator>
#include <optional>

#include "store/schema/page_region.hpp"

namespace kvferry::detail::store {
namespace {

/// Whether the page has `rows` of all the demand's cells. With `only_full_parts`, parts that are
/// partly filled do not count.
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

/// The length of the longest prefix that meets the demands of planes with no state or window.
std::size_t unanchored_prefix(std::span<Page* const> chain, std::span<const PlaneDemand> demands) {
  // A request's pages mostly have equal parts. Once a page's full parts meet all demands, any page
  // with the same signature needs no check.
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

/// Returns the length of `prefix` if a hit that ends there meets the anchored demand. Otherwise
/// returns the next shorter length that is worth trying.
std::size_t anchored_prefix(std::span<Page* const> prefix, const PlaneDemand& demand) {
  const Range tokens = tokens_of(prefix.size(), demand);
  const Range pages = demand.pages(tokens);
  for (std::int64_t page = pages.stop; page-- > pages.start;) {
    const auto position = static_cast<std::size_t>(page);
    // Skip all lengths that include this page: each would need at least the same rows of it.
    if (!covers(prefix[position], demand, demand.rows(tokens, page))) return position;
  }
  return prefix.size();
}

}  // namespace

std::size_t longest_hit(std::span<Page* const> chain, std::span<const PlaneDemand> demands) {
  chain = chain.first(unanchored_prefix(chain, demands));
  // Shortening the hit for one anchored plane may break another, so repeat until none shortens it.
  for (std::size_t before = chain.size() + 1; chain.size() < before;) {
    before = chain.size();
    for (const PlaneDemand& demand : demands) {
      if (demand.anchored()) chain = chain.first(anchored_prefix(chain, demand));
    }
  }
  // A context-parallel rank may need no row of the first pages, but missing pages alone are no hit.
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
        return part.filled.intersects(rows) && rects_overlap(demand.cells, part.shape->cells);
      };
      if (!part.slot && std::ranges::any_of(demands, is_demanded)) absent.emplace_back(i, &part);
    }
  }
  return absent;
}

}  // namespace kvferry::detail::store
