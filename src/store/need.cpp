#include "store/need.hpp"

#include <algorithm>
#include <iterator>

#include "layout/limits.hpp"
#include "store/keys.hpp"
#include "store/limits.hpp"

namespace kvferry::detail::store {

Range Need::pages(Range tokens) const {
  if (spec->state) {
    const std::int64_t stop = tokens.stop / page_tokens;
    if (stop == 0 || tokens.stop % page_tokens != 0) return {};
    return {.start = stop - 1, .stop = stop};
  }
  const Range moved = moved_rows(*spec, tokens);
  if (moved.size() == 0) return {};
  return {.start = moved.start / page_rows(), .stop = (moved.stop - 1) / page_rows() + 1};
}

RowMask Need::rows(Range tokens, std::int64_t page) const {
  if (!contains(pages(tokens), {.start = page, .stop = page + 1})) return {};
  const Range moved = moved_rows(*spec, tokens);
  const std::int64_t first = page * page_rows();
  if (spec->state ||
      (!deal.sharded() && contains(moved, {.start = first, .stop = first + page_rows()}))) {
    return RowMask::all(page_rows());
  }
  return RowMask::where(page_rows(), [&](std::int64_t row) {
    row += first;
    return row >= moved.start && row < moved.stop && deal.holds(row);
  });
}

std::vector<Need> needs_of(std::span<const CacheSpec> specs, const Catalogue& catalogue) {
  std::vector<Need> needs;
  for (const CacheSpec& spec : specs) {
    for (const PlaneSpec& plane : spec.planes) {
      needs.push_back({.spec = &plane,
                       .kind = catalogue.find(PlaneKind::of(plane)),
                       .cells = Cells::of(plane),
                       .deal = Deal::of(spec.token_shard, plane),
                       .page_tokens = catalogue.page_tokens()});
    }
  }
  return needs;
}

void require_storable(std::span<const CacheSpec> specs, std::int64_t page_tokens) {
  require_within(std::ssize(specs), 1, kMaxSpecs, "the number of specs");
  for (const CacheSpec& spec : specs) {
    validate(spec);
    require(!spec.model.empty(), "the cache names no model, so a store could not tell its pages ",
            "from another model's; give it one, such as model=\"org/name@revision\"");
    require(spec.model == specs[0].model, "the specs are of models '", specs[0].model, "' and '",
            spec.model, "'; expected one");
    for (const PlaneSpec& plane : spec.planes) {
      require(page_tokens % plane.tokens_per_row == 0, "plane '", plane.name, "': a row of ",
              plane.tokens_per_row, " tokens does not divide the store's pages of ", page_tokens);
    }
  }
}

void require_puttable(const Selection& selection, const PageKeys& keys, std::int64_t page_tokens,
                      std::uint64_t pool_bytes) {
  require_storable({&selection.spec, 1}, page_tokens);
  require_page_tokens(keys, page_tokens);
  const Range tokens = selection.tokens;
  require_within(tokens.stop, 0, kMaxTokens, "the stop of the tokens");
  require_within(tokens.start, 0, tokens.stop, "the start of the tokens");
  require(std::ssize(keys) >= tokens.stop / page_tokens, "there are ", keys.size(),
          " keys, but tokens ", tokens, " in pages of ", page_tokens, " need ",
          tokens.stop / page_tokens, "; keys count from the request's first page");
  const std::uint64_t slot = slot_bytes_for(pool_bytes);
  std::uint64_t bytes = 0;
  for (const PlaneSpec& plane : selection.spec.planes) {
    const auto rows = static_cast<std::uint64_t>(rows_in_page(plane, page_tokens));
    const std::uint64_t own = std::min<std::uint64_t>(bytes_per_row(plane) * rows, kMaxBytes);
    bytes += (own + slot - 1) / slot * slot;
  }
  require(bytes <= pool_bytes, "one page of this cache takes ", bytes,
          " B, but the store's host_bytes is ", pool_bytes);
}

}  // namespace kvferry::detail::store
