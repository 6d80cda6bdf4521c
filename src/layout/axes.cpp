#include "layout/axes.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <iterator>
#include <sstream>
#include <string_view>
#include <utility>

#include "layout/limits.hpp"
#include "runtime/require.hpp"

namespace kvferry::detail {
namespace {

constexpr std::array<std::string_view, 4> kNames = {"block", "token", "head", "dim"};

std::vector<std::int64_t> byte_strides(const Array& array, int layer) {
  const std::size_t rank = array.shape.size();
  require(array.strides.empty() || array.strides.size() == rank, "layer ", layer, " has ",
          array.strides.size(), " strides for ", rank, " axes");
  require_within(array.dtype.bytes, 1, kMaxRowBytes, "the size of dtype '", array.dtype.name, "'");
  std::vector<std::int64_t> strides(rank);
  std::int64_t dense = 1;
  for (std::size_t i = rank; i-- > 0;) {
    const std::int64_t extent = array.shape[i];
    require(extent >= 1, "layer ", layer, " has shape ", PrintedShape{&array.shape},
            "; expected no empty axis");
    if (extent == 1) continue;
    const std::int64_t stride = array.strides.empty() ? dense : array.strides[i];
    const std::int64_t most = kMaxBytes / array.dtype.bytes / extent;
    require(stride >= -most && stride <= most, "layer ", layer, " is larger than the limit of ",
            kMaxBytes, " B");
    strides[i] = stride * array.dtype.bytes;
    dense = stride * extent;
  }
  return strides;
}

// A conservative test. Any slice or permutation of a dense array passes, because each of its
// strides is at least the extent of all axes with smaller strides.
bool may_overlap(const Array& array, const std::vector<std::int64_t>& strides) {
  std::vector<std::pair<std::int64_t, std::int64_t>> axes;
  for (std::size_t i = 0; i < strides.size(); ++i) {
    if (array.shape[i] > 1) axes.emplace_back(std::abs(strides[i]), array.shape[i]);
  }
  std::ranges::sort(axes);
  std::int64_t spanned_bytes = array.dtype.bytes;
  for (const auto& [stride, extent] : axes) {
    if (stride < spanned_bytes) return true;
    spanned_bytes += stride * (extent - 1);
  }
  return false;
}

}  // namespace

Axes::Axes(std::string text, bool state) : text_(std::move(text)), state_(state) {
  require_within(std::ssize(text_), 0, kMaxTextBytes, "the length of axes");
  std::istringstream words(text_);
  for (std::string word; words >> word;) {
    const auto* name = std::ranges::find(kNames, word);
    require(name != kNames.end(), "axes '", text_, "' has '", word,
            "'; expected block, token, head or dim, with spaces between");
    const auto axis = static_cast<Axis>(name - kNames.begin());
    require(axis == Axis::dim || std::ranges::count(axes_, axis) == 0, "axes '", text_, "' has '",
            word, "' twice; only dim may repeat");
    axes_.push_back(axis);
  }
  require(std::ranges::count(axes_, Axis::block) == 1, "axes '", text_, "' has no block axis");
}

ArrayLayout Axes::read(const Array& array, int layer) const {
  require(array.shape.size() == axes_.size(), "layer ", layer, " has shape ",
          PrintedShape{&array.shape}, ", but axes '", text_, "' names ", axes_.size(), " axes");
  const std::vector<std::int64_t> strides = byte_strides(array, layer);
  require(array.data != nullptr, "layer ", layer, " has no memory");
  ArrayLayout layout;
  layout.overlaps = may_overlap(array, strides);
  for (std::size_t i = 0; i < axes_.size(); ++i) {
    const std::int64_t extent = array.shape[i];
    if (axes_[i] == Axis::block) {
      layout.blocks = extent;
      layout.strides.block = strides[i];
    } else if (axes_[i] == Axis::head) {
      layout.heads = extent;
      layout.strides.head = strides[i];
    } else if (axes_[i] == Axis::dim) {
      layout.row_shape.push_back(extent);
      layout.strides.dims.push_back(strides[i]);
    } else if (state_) {
      layout.row_shape.insert(layout.row_shape.begin(), extent);
      layout.strides.dims.insert(layout.strides.dims.begin(), strides[i]);
    } else {
      layout.rows = extent;
      layout.strides.row = strides[i];
    }
  }
  return layout;
}

}  // namespace kvferry::detail
