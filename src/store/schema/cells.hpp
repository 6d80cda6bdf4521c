// How the store names the cells of a page: a kind of plane, and some of its layers and heads.
// A cell is one head of one row of one layer. page_region.hpp adds the rows.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "copy/packing.hpp"
#include "layout/spec.hpp"

namespace kvferry::detail::store {

/// The identity of a plane in the store. Planes of the same kind can fill each other's cells, so
/// the kind leaves out which layers, heads and tokens a rank holds.
struct PlaneKind {
  std::string name;
  DType dtype;
  std::string format;
  std::vector<std::int64_t> row_shape;
  std::int64_t heads = 0;  ///< In the whole model.
  std::int64_t tokens_per_row = 1;
  bool state = false;

  static PlaneKind of(const PlaneSpec& plane);
};

/// A range of heads in each of some layers.
struct CellRect {
  std::vector<int> layers;  ///< Ascending.
  Range heads;

  static CellRect of(const PlaneSpec& plane);
};

// These two field orders are part of the disk format, and must never change.
auto fields(MaybeConst<PlaneKind> auto& x) {
  return std::tie(x.name, x.dtype, x.format, x.row_shape, x.heads, x.tokens_per_row, x.state);
}
auto fields(MaybeConst<CellRect> auto& x) { return std::tie(x.layers, x.heads); }

/// Describes a part as a plane of a cache: it holds just `cells`, and each block is one page.
PlaneSpec page_plane(const PlaneKind& kind, const CellRect& cells, std::int64_t page_tokens);

inline std::int64_t rows_in_page(const PlaneSpec& plane, std::int64_t page_tokens) {
  return plane.state ? 1 : page_tokens / plane.tokens_per_row;
}

/// The packed form of a part that holds a whole page of `plane`, or nothing if it has none.
std::optional<packing::Layout> packed_layout(const PlaneSpec& plane, std::int64_t page_tokens);

/// The size of one row, over all of the plane's layers and heads.
std::uint64_t bytes_per_row(const PlaneSpec& plane);

}  // namespace kvferry::detail::store
