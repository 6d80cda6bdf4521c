// The client's half of planning a put or restore: turns a grant's extents into a copy plan. Pure.
// The store chose those extents, in index/write_reservation.hpp or index/restore_plan.hpp.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "copy/page_packing.hpp"
#include "layout/plan.hpp"
#include "store/client/operation_kind.hpp"
#include "store/schema/store_service.hpp"

namespace kvferry::detail::store {

/// What to ask the service for. Planes of which the span has no layer are left out.
SpanSelection selection_of(const SpanData& span);

struct PoolCopyPlan {
  Plan plan;                       ///< Completes one layer after another.
  std::vector<Range> pool_ranges;  ///< The bytes of the pool that the plan may touch.
  packing::PagePacking packing;
  struct PackedPart {
    std::uint32_t slot;
    packing::Layout layout;
  };
  std::vector<PackedPart> packed_parts;  ///< In a put, one for each of `packing`'s counters.

  /// The first slots of the parts whose count of `spilled` tiles is more than they take.
  [[nodiscard]] std::vector<std::uint32_t> overflowed(std::span<const std::uint32_t> spilled) const;
  /// The payload of the parts that `overflowed` has returned.
  [[nodiscard]] std::uint64_t bytes_of(std::span<const std::uint32_t> slots) const;
};

/// Plans the copy between `span` and the `extents` that were granted for `selection_of(span)`.
PoolCopyPlan plan_pool_copy(OperationKind kind, const SpanData& span,
                            const std::vector<PartExtent>& extents, const HostPool& pool,
                            std::int64_t page_tokens);

}  // namespace kvferry::detail::store
