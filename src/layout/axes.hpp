// Parses a plane's `axes` string, and interprets arrays by it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kvferry/cache.hpp"
#include "layout/cache_data.hpp"

namespace kvferry::detail {

/// The extents and strides of one array, by the meaning of each axis.
struct ArrayLayout {
  std::int64_t blocks = 1;
  std::int64_t rows = 1;
  std::int64_t heads = 1;
  std::vector<std::int64_t> row_shape;
  Strides strides;
  bool overlaps = false;  ///< Whether two elements may share a byte, as in a broadcast view.
};

/// A plane's parsed `axes` string.
class Axes {
 public:
  /// State is moved whole, so for a `state` plane the token axis counts as the row's first dim.
  Axes(std::string text, bool state);

  /// Throws if `array` does not fit the axes. `layer` names the array in the error.
  [[nodiscard]] ArrayLayout read(const Array& array, int layer) const;

 private:
  enum class Axis : std::uint8_t { block, token, head, dim };

  std::string text_;
  bool state_;
  std::vector<Axis> axes_;
};

}  // namespace kvferry::detail
