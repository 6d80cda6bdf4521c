#include "layout/strides.hpp"

#include <array>

#include "layout/limits.hpp"

namespace kvferry::detail {

static_assert(kMaxAxes == kMaxDims + 1);

std::int64_t merge_axes(Piece& piece, const PlaneSpec& spec, std::int64_t heads,
                        const Strides* source, const Strides* destination) {
  struct Axis {
    std::int64_t extent, source, destination, linear;
  };
  std::array<Axis, kMaxAxes + 1> axes{};  // Innermost first, from the bytes of an element.
  axes[0] = {.extent = spec.dtype.bytes, .source = 1, .destination = 1, .linear = 1};
  std::size_t last = 0;
  for (std::size_t dim = spec.row_shape.size() + 1; dim-- > 0;) {
    Axis& inner = axes[last];
    const std::int64_t linear = inner.extent * inner.linear;
    const auto stride = [&](const Strides* side) {
      if (side == nullptr) return linear;
      return dim == 0 ? side->head : side->dims[dim - 1];
    };
    const Axis outer{.extent = dim == 0 ? heads : spec.row_shape[dim - 1],
                     .source = stride(source),
                     .destination = stride(destination),
                     .linear = linear};
    if (outer.extent == 1) continue;
    if (outer.source == inner.extent * inner.source &&
        outer.destination == inner.extent * inner.destination) {
      inner.extent *= outer.extent;
    } else {
      axes[++last] = outer;
    }
  }
  piece.axes = static_cast<std::uint32_t>(last);
  for (std::size_t i = 0; i < last; ++i) {
    piece.axis_bytes[i] = Divider::by(axes[last - i].linear);
    piece.source.axis_strides[i] = axes[last - i].source;
    piece.destination.axis_strides[i] = axes[last - i].destination;
  }
  return axes[0].extent;
}

std::uint64_t stride_bits(const PieceSide& side) {
  auto bits = static_cast<std::uint64_t>(side.entry_stride) |
              static_cast<std::uint64_t>(side.block_stride) |
              static_cast<std::uint64_t>(side.row_stride);
  for (const std::int64_t stride : side.axis_strides) bits |= static_cast<std::uint64_t>(stride);
  return bits;
}

}  // namespace kvferry::detail
