#include "kvferry/cache.hpp"

#include "layout/cache_data.hpp"
#include "layout/span_data.hpp"

namespace kvferry {

Range Span::tokens() const { return data_->tokens; }
std::uint64_t Span::bytes() const { return data_->bytes; }

Cache::Cache(const std::vector<Plane>& planes, const CacheOptions& options)
    : data_(detail::make_cache(planes, options)) {}

const CacheSpec& Cache::spec() const { return data_->spec; }
Device Cache::device() const { return data_->device; }

Span Cache::span(BlockTable blocks, Range tokens, const SpanOptions& options) const {
  return detail::Access::wrap(detail::make_span(data_, blocks, tokens, options));
}

Span Cache::span(const std::map<std::string, BlockTable>& blocks, Range tokens,
                 const SpanOptions& options) const {
  return detail::Access::wrap(detail::make_span(data_, blocks, tokens, options));
}

}  // namespace kvferry
