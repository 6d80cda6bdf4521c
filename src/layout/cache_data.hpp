#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "kvferry/cache.hpp"
#include "layout/spec.hpp"

namespace kvferry::detail {

/// In bytes; 0 for an axis that is absent or has one element.
struct Strides {
  std::int64_t block = 0;
  std::int64_t row = 0;
  std::int64_t head = 0;
  std::vector<std::int64_t> dims;

  bool operator==(const Strides&) const = default;
};

/// How a plane lies in memory, apart from where.
struct PlaneLayout {
  std::int64_t blocks = 0;  ///< Of the layer that has the fewest.
  std::int64_t rows_per_block = 1;
  std::vector<Strides> strides;           ///< One for each run of layers that share them.
  std::vector<std::uint32_t> strides_of;  ///< For each layer, an index into those.
};

/// All of a cache that means the same in another process.
struct CacheDescription {
  CacheSpec spec;
  std::vector<PlaneLayout> layouts;  ///< For each plane.
  Device device;
};

auto fields(Like<Strides> auto& x) { return std::tie(x.block, x.row, x.head, x.dims); }
auto fields(Like<PlaneLayout> auto& x) {
  return std::tie(x.blocks, x.rows_per_block, x.strides, x.strides_of);
}
auto fields(Like<CacheDescription> auto& x) { return std::tie(x.spec, x.layouts, x.device); }

struct CacheData : CacheDescription {
  std::uint64_t id = 0;  ///< Never used twice in a process.
  /// By plane and layer. Empty for a peer's cache that is not mapped here.
  std::vector<std::vector<std::uintptr_t>> bases;
  std::vector<std::string> unwritable;  ///< For each plane: why it cannot be filled, or empty.
  bool aliased = false;                 ///< Some of its arrays start at the same address.
  std::vector<std::shared_ptr<const void>> owners;
};

using CachePtr = std::shared_ptr<const CacheData>;

CachePtr make_cache(const std::vector<Plane>& planes, const CacheOptions& options);

/// Checks a description that came from a peer as strictly as a user's planes are checked.
void validate(const CacheDescription& cache);

/// The array's blocks that one table entry stands for.
std::int64_t blocks_per_entry(const PlaneSpec& plane, const PlaneLayout& layout);

/// The bytes that a layer's cells lie in, relative to its base. Negative strides reach below 0.
Range footprint(const PlaneSpec& plane, const PlaneLayout& layout, std::size_t layer);

}  // namespace kvferry::detail
