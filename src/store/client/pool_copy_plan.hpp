// From spans to what a directory is asked, and from its grants to plans. Pure.
#pragma once

#include <cstdint>
#include <vector>

#include "layout/plan.hpp"
#include "store/client/operation_kind.hpp"
#include "store/schema/store_service.hpp"

namespace kvferry::detail::store {

SpanSelection selection_of(const SpanData& span);

struct PoolCopyPlan {
  Plan plan;                       ///< By layer.
  std::vector<Range> pool_ranges;  ///< The bytes of the pool that it may touch.
};

/// Between `span` and the extents that were granted for its selection.
PoolCopyPlan plan_pool_copy(OperationKind kind, const SpanData& span,
                            const std::vector<PartExtent>& extents, const HostPool& pool,
                            std::int64_t page_tokens);

}  // namespace kvferry::detail::store
