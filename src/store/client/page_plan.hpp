// From spans to what a directory is asked, and from its grants to plans. Pure.
#pragma once

#include <cstdint>
#include <vector>

#include "layout/plan.hpp"
#include "store/schema/store_service.hpp"

namespace kvferry::detail::store {

Selection selection_of(const SpanData& span);

struct PagePlan {
  Plan plan;                 ///< By layer.
  std::vector<Range> parts;  ///< The bytes of the pool that it may touch.
};

/// Between `span` and the extents that were granted for its selection.
PagePlan plan_pages(const SpanData& span, const std::vector<Extent>& extents, bool put,
                    const Pool& pool, std::int64_t page_tokens);

}  // namespace kvferry::detail::store
