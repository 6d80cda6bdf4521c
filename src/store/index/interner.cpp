#include "store/index/interner.hpp"

#include "store/schema/digests.hpp"

namespace kvferry::detail::store {

const InternedModel* Interner::intern(const std::string& model) {
  return &models_.try_emplace(model, InternedModel{.name = model, .seed = xxh64(model, 0)})
              .first->second;
}

const PlaneKind* Interner::intern(const PlaneKind& plane) {
  return &planes_.try_emplace(to_bytes(plane), plane).first->second;
}

const PartShape* Interner::intern(const PlaneKind* plane, const CellRect& cells) {
  const auto [found, fresh] = shapes_.try_emplace(to_bytes(*plane) + to_bytes(cells));
  if (fresh) {
    const PlaneSpec spec = page_plane(*plane, cells, page_tokens_);
    const std::int64_t rows = rows_in_page(spec, page_tokens_);
    found->second = {.plane = plane,
                     .cells = cells,
                     .rows = rows,
                     .bytes = bytes_per_row(spec) * static_cast<std::uint64_t>(rows),
                     .tag = xxh64(found->first, 0)};
  }
  return &found->second;
}

const InternedModel* Interner::find(const std::string& model) const {
  const auto found = models_.find(model);
  return found == models_.end() ? nullptr : &found->second;
}

const PlaneKind* Interner::find(const PlaneKind& plane) const {
  const auto found = planes_.find(to_bytes(plane));
  return found == planes_.end() ? nullptr : &found->second;
}

}  // namespace kvferry::detail::store
