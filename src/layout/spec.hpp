// Serialization, validation and comparison of cache specs.
#pragma once

#include <cstdint>
#include <ostream>
#include <string>
#include <tuple>
#include <vector>

#include "kvferry/device.hpp"
#include "kvferry/spec.hpp"
#include "runtime/serialize.hpp"

namespace kvferry {

auto fields(MaybeConst<Range> auto& x) { return std::tie(x.start, x.stop); }
auto fields(MaybeConst<Heads> auto& x) { return std::tie(x.start, x.stop, x.total); }
auto fields(MaybeConst<TokenShard> auto& x) { return std::tie(x.rank, x.size, x.run); }
auto fields(MaybeConst<DType> auto& x) { return std::tie(x.name, x.bytes); }
auto fields(MaybeConst<Device> auto& x) { return std::tie(x.kind, x.index); }
auto fields(MaybeConst<PlaneSpec> auto& x) {
  return std::tie(x.name, x.dtype, x.format, x.row_shape, x.layers, x.heads, x.tokens_per_row,
                  x.window, x.state, x.group, x.block_tokens);
}
auto fields(MaybeConst<CacheSpec> auto& x) { return std::tie(x.model, x.token_shard, x.planes); }

inline std::ostream& operator<<(std::ostream& out, Range range) {
  return out << '[' << range.start << ", " << range.stop << ')';
}

namespace detail {

/// Wraps extents so that they print as "[2, 16, 128]".
struct PrintedShape {
  const std::vector<std::int64_t>* extents;
};
std::ostream& operator<<(std::ostream& out, PrintedShape shape);

/// Runs `check`, and prefixes the message of any error with the plane's name.
template <typename Check>
void name_plane_in_errors(const std::string& name, const Check& check) {
  try {
    check();
  } catch (const Error& error) {
    fail(error.code(), "plane '", name, "': ", error.what());
  }
}

void validate(const Heads& heads);
/// Checks every limit and internal consistency, for specs from users and from peers alike.
void validate(const CacheSpec& spec);

/// Throws a mismatch unless cells of one plane can fill cells of the other.
void require_compatible(const PlaneSpec& source, const PlaneSpec& destination);

/// The bytes of one head of one row.
std::int64_t cell_bytes(const PlaneSpec& plane);

inline bool is_bf16(const DType& dtype) { return dtype.name == "bfloat16" && dtype.bytes == 2; }

/// The index of the plane of that name, or -1.
int find_plane(const CacheSpec& spec, const std::string& name);

}  // namespace detail
}  // namespace kvferry
