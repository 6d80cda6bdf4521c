// The description of a cache without its memory, and the value types that make it up.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kvferry/export.hpp"

namespace kvferry {

/// The half-open interval [start, stop).
struct Range {
  std::int64_t start = 0;
  std::int64_t stop = 0;

  [[nodiscard]] constexpr std::int64_t size() const { return stop - start; }
  bool operator==(const Range&) const = default;
};

/// The heads [start, stop) that a rank holds, of `total` in the model.
struct Heads {
  std::int64_t start = 0;
  std::int64_t stop = 0;
  std::int64_t total = 0;

  /// The heads of tensor-parallel `rank` of `size`. With more ranks than heads, neighbouring ranks
  /// hold the same head.
  KVFERRY_API static Heads shard(std::int64_t total, std::int64_t size, std::int64_t rank);

  bool operator==(const Heads&) const = default;
};

/// Context parallelism: runs of `run` tokens are assigned round-robin to `size` ranks.
struct TokenShard {
  std::int64_t rank = 0;
  std::int64_t size = 1;
  std::int64_t run = 1;

  bool operator==(const TokenShard&) const = default;
};

/// An element type. kvferry never interprets elements; both sides must name the same type.
struct DType {
  std::string name;  ///< As NumPy and PyTorch spell it: "bfloat16", "float8_e4m3fn", "uint8".
  std::int64_t bytes = 0;

  bool operator==(const DType&) const = default;
};

/// What a plane holds, without its addresses and strides.
struct PlaneSpec {
  std::string name;
  DType dtype;
  std::string format;
  std::vector<std::int64_t> row_shape;  ///< The extents of the `dim` axes.
  std::vector<int> layers;              ///< Global ids, ascending.
  Heads heads;
  std::int64_t tokens_per_row = 1;
  std::int64_t window = 0;  ///< 0: every token.
  bool state = false;
  std::string group;
  /// Tokens for each block-table entry; 0 for state whose table has one entry.
  std::int64_t block_tokens = 0;

  bool operator==(const PlaneSpec&) const = default;
};

/// The description of a cache without its memory.
struct CacheSpec {
  std::string model;
  TokenShard token_shard;
  std::vector<PlaneSpec> planes;

  bool operator==(const CacheSpec&) const = default;
};

}  // namespace kvferry
