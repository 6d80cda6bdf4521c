// Which cells of each page a rank puts, looks up or restores.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "layout/rows.hpp"
#include "store/index/interner.hpp"
#include "store/schema/row_mask.hpp"

namespace kvferry::detail::store {

/// The demand of one plane of one rank. `*spec` must outlive the demand.
struct PlaneDemand {
  const PlaneSpec* spec = nullptr;
  const PlaneKind* kind = nullptr;  ///< Null if the store has never seen such a plane.
  CellRect cells;
  RowShard row_shard;
  std::int64_t page_tokens = 0;

  /// Whether the demanded rows depend on where the tokens stop, as with state or a window.
  [[nodiscard]] bool anchored() const { return spec->state || spec->window > 0; }
  [[nodiscard]] std::int64_t page_rows() const { return rows_in_page(*spec, page_tokens); }
  /// The positions of the pages that have rows of `tokens`. State belongs to the page that ends at
  /// `tokens.stop`, and to no page if the tokens stop within one.
  [[nodiscard]] Range pages(Range tokens) const;
  /// The rank's rows of `tokens` in the page at position `page`.
  [[nodiscard]] RowMask rows(Range tokens, std::int64_t page) const;
};

/// One demand for each plane of each spec, in order.
std::vector<PlaneDemand> demands_of(std::span<const CacheSpec> specs, const Interner& interner);

}  // namespace kvferry::detail::store
