// Election: chooses exactly one source for each cell of a destination span.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "kvferry/error.hpp"
#include "layout/rows.hpp"
#include "layout/span_data.hpp"

namespace kvferry::detail {

/// A box of cells of one plane, in global coordinates.
struct Box {
  std::uint32_t plane = 0;  ///< An index into the planes of the source span.
  std::vector<int> layers;  ///< Ascending.
  Range heads;
  RowSet rows;
};

auto fields(MaybeConst<Box> auto& x) { return std::tie(x.plane, x.layers, x.heads, x.rows); }

/// The cells that one source was elected for. Their linear order is box, layer, row, head, dim.
struct Share {
  std::vector<Box> boxes;
  std::uint64_t bytes = 0;
};

/// No source holds some cell. This is the only mismatch that one more source could resolve.
struct UncoveredError : Error {
  explicit UncoveredError(const std::string& message) : Error(ErrorCode::mismatch, message) {}
};

/// Gives each cell of `destination` exactly one source. Cells that several sources hold are spread
/// to balance the load. Returns a share for each source, or throws a mismatch.
std::vector<Share> elect(std::span<const SpanPtr> sources, const SpanData& destination);

/// `elect` for spans of this process, plus every check that must precede a copy between them.
std::vector<Share> elect_local(std::span<const SpanPtr> sources, const SpanData& destination);

/// Throws unless all `boxes`, which a peer requested, lie within `span`. Returns their total size.
std::uint64_t require_within_span(const std::vector<Box>& boxes, const SpanData& span);

}  // namespace kvferry::detail
