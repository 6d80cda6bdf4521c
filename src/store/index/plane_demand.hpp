#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "layout/rows.hpp"
#include "store/index/interner.hpp"
#include "store/schema/row_mask.hpp"

namespace kvferry::detail::store {

/// What one plane of a rank takes of each page. Its spec must outlive it.
struct PlaneDemand {
  const PlaneSpec* spec = nullptr;
  const PlaneKind* kind = nullptr;  ///< Null if the store has never had such a plane.
  CellRect cells;
  RowShard row_shard;
  std::int64_t page_tokens = 0;

  /// Whether which rows it takes depends on where the tokens stop.
  [[nodiscard]] bool anchored() const { return spec->state || spec->window > 0; }
  [[nodiscard]] std::int64_t page_rows() const { return rows_in_page(*spec, page_tokens); }
  /// State belongs to the page that ends where the tokens stop, if there is one.
  [[nodiscard]] Range pages(Range tokens) const;
  [[nodiscard]] RowMask rows(Range tokens, std::int64_t page) const;
};

std::vector<PlaneDemand> demands_of(std::span<const CacheSpec> specs, const Interner& interner);

}  // namespace kvferry::detail::store
