// The client's half of planning a put or restore: turns a grant's extents into a copy plan. Pure.
// The store chose those extents, in index/write_reservation.hpp or index/restore_plan.hpp.
#pragma once

#include <cstdint>
#include <vector>

#include "layout/plan.hpp"
#include "store/client/operation_kind.hpp"
#include "store/schema/store_service.hpp"

namespace kvferry::detail::store {

/// What to ask the service for. Planes of which the span has no layer are left out.
SpanSelection selection_of(const SpanData& span);

struct PoolCopyPlan {
  Plan plan;                       ///< Completes one layer after another.
  std::vector<Range> pool_ranges;  ///< The bytes of the pool that the plan may touch.
};

/// Plans the copy between `span` and the `extents` that were granted for `selection_of(span)`.
PoolCopyPlan plan_pool_copy(OperationKind kind, const SpanData& span,
                            const std::vector<PartExtent>& extents, const HostPool& pool,
                            std::int64_t page_tokens);

}  // namespace kvferry::detail::store
