// What the store knows of the logical array, apart from tokens.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "layout/spec.hpp"

namespace kvferry::detail::store {

/// What must be equal for one plane's cells to stand for another's: never a rank's share.
struct PlaneKind {
  std::string name;
  DType dtype;
  std::string format;
  std::vector<std::int64_t> row_shape;
  std::int64_t heads = 0;
  std::int64_t tokens_per_row = 1;
  bool state = false;

  static PlaneKind of(const PlaneSpec& plane);
};

/// Some heads of some layers.
struct CellRect {
  std::vector<int> layers;  ///< Ascending.
  Range heads;

  static CellRect of(const PlaneSpec& plane);
};

// The disk format has these two.
auto fields(Like<PlaneKind> auto& x) {
  return std::tie(x.name, x.dtype, x.format, x.row_shape, x.heads, x.tokens_per_row, x.state);
}
auto fields(Like<CellRect> auto& x) { return std::tie(x.layers, x.heads); }

/// The plane of an unsharded cache that holds just these cells, in blocks of a page.
PlaneSpec page_plane(const PlaneKind& kind, const CellRect& cells, std::int64_t page_tokens);

inline std::int64_t rows_in_page(const PlaneSpec& plane, std::int64_t page_tokens) {
  return plane.state ? 1 : page_tokens / plane.tokens_per_row;
}

/// The size of one row of all its layers and heads.
std::uint64_t bytes_per_row(const PlaneSpec& plane);

}  // namespace kvferry::detail::store
