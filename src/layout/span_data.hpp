// The validated form of a `Span`: its tokens, layers and block tables.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kvferry/cache.hpp"
#include "layout/cache_data.hpp"
#include "layout/rows.hpp"

namespace kvferry::detail {

/// The entries of a block table that a span uses.
struct TableSlice {
  std::int64_t first_entry = 0;
  std::vector<std::uint32_t> blocks;
};

/// The layers of one plane that a span includes. With no layers, the plane is left out.
struct PlaneSelection {
  std::vector<int> layers;  ///< Global ids, ascending.
  std::uint32_t table = 0;  ///< An index into `tables`; planes with equal entries share one.
};

/// The address-free part of a span, which can be sent to another process.
struct SpanDescription {
  Range tokens;
  std::vector<PlaneSelection> planes;  ///< For each plane of the cache.
  std::vector<TableSlice> tables;
};

auto fields(MaybeConst<TableSlice> auto& x) { return std::tie(x.first_entry, x.blocks); }
auto fields(MaybeConst<PlaneSelection> auto& x) { return std::tie(x.layers, x.table); }
auto fields(MaybeConst<SpanDescription> auto& x) { return std::tie(x.tokens, x.planes, x.tables); }

/// A span together with its cache.
struct SpanData : SpanDescription {
  CachePtr cache;
  std::uint64_t bytes = 0;

  [[nodiscard]] const PlaneSpec& spec(std::size_t plane) const { return cache->spec.planes[plane]; }
  [[nodiscard]] RowShard row_shard(std::size_t plane) const {
    return RowShard::of(cache->spec.token_shard, spec(plane));
  }
  [[nodiscard]] Range rows(std::size_t plane) const { return moved_rows(spec(plane), tokens); }
};

using SpanPtr = std::shared_ptr<const SpanData>;

SpanPtr make_span(CachePtr cache, BlockTable blocks, Range tokens, const SpanOptions& options);
SpanPtr make_span(CachePtr cache, const std::map<std::string, BlockTable>& blocks, Range tokens,
                  const SpanOptions& options);
/// Makes a span from a peer's description, which is validated as strictly as a user's arguments.
SpanPtr make_span(CachePtr cache, SpanDescription description);

/// For `Stats::reason`: why the span has no bytes. It is empty if the span has some.
std::string reason_if_empty(const SpanData& span);

/// Throws unless each of the span's cells is a distinct piece of memory that may be written.
void require_writable(const SpanData& span);
/// Throws if filling `destination` would overwrite blocks that `source` is read from.
void require_apart(const SpanData& source, const SpanData& destination);

/// Converts between the public types and their private data.
struct Access {
  static Span wrap(SpanPtr data) { return Span(std::move(data)); }
  static const CachePtr& data(const Cache& cache) { return cache.data_; }
  static const SpanPtr& data(const Span& span) { return span.data_; }
  static std::vector<SpanPtr> data(std::span<const Span> spans) {
    std::vector<SpanPtr> all;
    all.reserve(spans.size());
    for (const Span& span : spans) all.push_back(span.data_);
    return all;
  }
};

}  // namespace kvferry::detail
