#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kvferry/cache.hpp"
#include "layout/cache_data.hpp"

namespace kvferry::detail {

/// One array, with its axes sorted by meaning.
struct ArrayLayout {
  std::int64_t blocks = 1;
  std::int64_t rows = 1;
  std::int64_t heads = 1;
  std::vector<std::int64_t> row_shape;
  Strides strides;
  bool overlaps = false;  ///< Whether two elements may share a byte, as in a broadcast view.
};

/// A plane's `axes` string.
class Axes {
 public:
  /// State moves whole, so its token axis counts as the row's first dim.
  Axes(std::string text, bool state);

  [[nodiscard]] ArrayLayout read(const Array& array, int layer) const;

 private:
  enum class Axis : std::uint8_t { block, token, head, dim };

  std::string text_;
  bool state_;
  std::vector<Axis> axes_;
};

}  // namespace kvferry::detail
