// The validated form of a `Cache`: its spec, strides and base addresses.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "kvferry/cache.hpp"
#include "layout/spec.hpp"

namespace kvferry::detail {

/// The strides of one array, in bytes; 0 for an axis that is absent or has one element.
struct Strides {
  std::int64_t block = 0;
  std::int64_t row = 0;
  std::int64_t head = 0;
  std::vector<std::int64_t> dims;

  bool operator==(const Strides&) const = default;
};

/// How a plane is laid out in memory, without its addresses.
struct PlaneLayout {
  std::int64_t blocks = 0;  ///< The minimum over the plane's layers.
  std::int64_t rows_per_block = 1;
  std::vector<Strides> strides;           ///< One for each run of layers with equal strides.
  std::vector<std::uint32_t> strides_of;  ///< For each layer, an index into `strides`.
};

/// The address-free part of a cache, which can be sent to another process.
struct CacheDescription {
  CacheSpec spec;
  std::vector<PlaneLayout> layouts;  ///< For each plane.
  Device device;
};

auto fields(MaybeConst<Strides> auto& x) { return std::tie(x.block, x.row, x.head, x.dims); }
auto fields(MaybeConst<PlaneLayout> auto& x) {
  return std::tie(x.blocks, x.rows_per_block, x.strides, x.strides_of);
}
auto fields(MaybeConst<CacheDescription> auto& x) { return std::tie(x.spec, x.layouts, x.device); }

/// A cache with its addresses in this process.
struct CacheData : CacheDescription {
  std::uint64_t id = 0;  ///< Unique within the process, and never reused.
  /// Base addresses by plane and layer. Empty for a peer's cache that is not mapped here.
  std::vector<std::vector<std::uintptr_t>> bases;
  std::vector<std::string> unwritable;  ///< For each plane: why it is unwritable, or empty.
  bool aliased = false;                 ///< Some arrays start at the same address.
  std::vector<std::shared_ptr<const void>> owners;
};

using CachePtr = std::shared_ptr<const CacheData>;

CachePtr make_cache(const std::vector<Plane>& planes, const CacheOptions& options);

/// Validates a peer's description as strictly as `make_cache` validates a user's planes.
void validate(const CacheDescription& cache);

/// The number of array blocks that one block-table entry stands for.
std::int64_t blocks_per_entry(const PlaneSpec& plane, const PlaneLayout& layout);

/// The byte range that a layer's cells span, relative to the layer's base. With negative strides,
/// the range starts below 0.
Range footprint(const PlaneSpec& plane, const PlaneLayout& layout, std::size_t layer);

}  // namespace kvferry::detail
