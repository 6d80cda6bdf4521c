// Describes one rank's KV cache in place, and the part of that cache which a request occupies.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kvferry/device.hpp"
#include "kvferry/export.hpp"
#include "kvferry/spec.hpp"

namespace kvferry {

namespace detail {
struct Access;
struct CacheData;
struct SpanData;
}  // namespace detail

/// A strided view of memory that the engine owns.
struct Array {
  void* data = nullptr;
  DType dtype{};
  std::vector<std::int64_t> shape{};
  std::vector<std::int64_t> strides{};  ///< In elements, as in DLPack. Empty: row-major.
  Device device{};
  bool read_only = false;
  /// Keeps `data` alive. Held while the cache, a span of it or a transfer lives, and released on
  /// any thread. Without an owner, the caller must keep `data` valid for that long.
  std::shared_ptr<const void> owner{};
};

/// One kind of per-layer data, such as K, V or an index key. docs/caches.md explains each field.
struct Plane {
  std::string name{};
  std::map<int, Array> layers{};  ///< By global layer id.
  std::string axes = "block token head dim";
  std::optional<Heads> heads{};  ///< Either this or `replicated` is required.
  bool replicated = false;
  std::string format{};
  std::int64_t tokens_per_row = 1;
  std::optional<std::int64_t> window{};
  bool state = false;
  std::string group = "default";
  std::optional<std::int64_t> block_tokens{};
};

struct CacheOptions {
  std::string model{};
  TokenShard token_shard{};
};

/// Block ids in token order, from token 0. The table is read only during the call that takes it.
using BlockTable = std::span<const std::int64_t>;

/// Narrows a span to some of its cache's planes and layers.
struct SpanOptions {
  std::optional<std::vector<std::string>> planes{};
  std::optional<std::vector<int>> layers{};  ///< Layer ids that the cache lacks are ignored.
};

/// The part of one cache that one request occupies. Immutable and cheap to copy; keeps the cache
/// alive.
class KVFERRY_API Span {
 public:
  [[nodiscard]] Range tokens() const;
  /// The total size of the span's cells.
  [[nodiscard]] std::uint64_t bytes() const;

 private:
  friend struct detail::Access;
  explicit Span(std::shared_ptr<const detail::SpanData> data) : data_(std::move(data)) {}

  std::shared_ptr<const detail::SpanData> data_;
};

/// One rank's KV cache, described in place. Immutable, cheap to copy, safe to share over threads.
class KVFERRY_API Cache {
 public:
  explicit Cache(const std::vector<Plane>& planes, const CacheOptions& options = {});

  [[nodiscard]] const CacheSpec& spec() const;
  [[nodiscard]] Device device() const;

  /// Makes a span of planes that all use the same block table.
  [[nodiscard]] Span span(BlockTable blocks, Range tokens, const SpanOptions& options = {}) const;
  /// Makes a span with one block table for each group of planes.
  [[nodiscard]] Span span(const std::map<std::string, BlockTable>& blocks, Range tokens,
                          const SpanOptions& options = {}) const;

 private:
  friend struct detail::Access;

  std::shared_ptr<const detail::CacheData> data_;
};

}  // namespace kvferry
