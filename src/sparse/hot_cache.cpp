#include "kvferry/hot_cache.hpp"

#include "layout/span_data.hpp"
#include "runtime/require.hpp"
#include "sparse/hot_rows.hpp"

namespace kvferry {

HotCache::HotCache(const Cache& host, const Cache& hot, const HotCacheOptions& options)
    : rows_(std::make_shared<detail::sparse::HotRows>(detail::Access::data(host),
                                                      detail::Access::data(hot), options)) {}

std::int64_t HotCache::seats() const { return rows_->seats(); }

void HotCache::fetch(int layer, const Integers& indices, const Batch& batch, std::int32_t* out,
                     std::int64_t out_stride) const {
  rows_->fetch(layer, indices, batch, out, out_stride);
}

void HotCache::write(int layer, const std::map<std::string, Array>& rows,
                     const Batch& batch) const {
  rows_->write(layer, rows, batch);
}

void HotCache::invalidate(std::int64_t seat, std::int64_t start, Stream stream) const {
  detail::require_within(seat, 0, seats() - 1, "the seat");
  rows_->invalidate({.start = seat, .stop = seat + 1}, start, stream);
}

void HotCache::invalidate(const Integers& seats, const Integers& starts, Stream stream) const {
  rows_->invalidate(seats, starts, stream);
}

HotStats HotCache::stats(Stream stream) const { return rows_->stats(stream); }

}  // namespace kvferry
