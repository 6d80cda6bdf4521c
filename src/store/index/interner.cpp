#include "store/index/interner.hpp"

#include "store/schema/digests.hpp"

namespace kvferry::detail::store {

const InternedModel* Interner::intern(const std::string& model) {
  return &models_
              .try_emplace(
                  model,
                  InternedModel{.name = model, .seed = xxh64(model, 0), .usage = {.model = model}})
              .first->second;
}

const PlaneKind* Interner::intern(const PlaneKind& plane) {
  return &planes_.try_emplace(to_bytes(plane), plane).first->second;
}

const PartShape* Interner::intern(const PlaneKind* plane, const CellRect& cells) {
  const auto [found, fresh] = shapes_.try_emplace(to_bytes(*plane) + to_bytes(cells));
  PartShape& shape = found->second;
  if (!fresh) return &shape;
  const PlaneSpec spec = page_plane(*plane, cells, page_tokens_);
  shape = {.plane = plane,
           .cells = cells,
           .rows = rows_in_page(spec, page_tokens_),
           .row_bytes = bytes_per_row(spec),
           .tag = xxh64(found->first, 0)};
  shape.bytes = shape.row_bytes * static_cast<std::uint64_t>(shape.rows);
  if (const auto layout = packed_layout(spec, page_tokens_)) {
    PartShape& packed = shapes_[found->first + "packed"] = shape;
    packed.bytes = layout->bytes();
    packed.tag = xxh64(found->first, 1);
    packed.packed = layout;
    shape.as_packed = &packed;
  }
  return &shape;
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
