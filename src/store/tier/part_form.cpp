#include "store/tier/part_form.hpp"

#include <cstring>
#include <iterator>
#include <utility>

#include "store/index/page_index.hpp"
#include "store/schema/checks.hpp"

namespace kvferry::detail::store {
namespace {

struct StoredForm {
  PlaneKind plane;
  CellRect cells;
  std::vector<std::uint8_t> rows{};  ///< 1 for each filled row. Empty if all are filled.
};

auto fields(MaybeConst<StoredForm> auto& x) { return std::tie(x.plane, x.cells, x.rows); }

/// Follows the form of a packed part, and names the packing.
constexpr std::string_view kPackedSuffix = "bf16-in-12";

}  // namespace

std::string encode_form(const PartForm& form) {
  StoredForm stored{.plane = *form.shape->plane, .cells = form.shape->cells};
  for (std::uint32_t row = 0; !form.rows.full() && std::cmp_less(row, form.shape->rows); ++row) {
    stored.rows.push_back(form.rows.contains(row) ? 1 : 0);
  }
  return to_bytes(stored) + std::string(form.shape->packed ? kPackedSuffix : "");
}

std::optional<PartForm> decode_form(Interner& interner, std::string_view bytes) {
  const bool packed = bytes.ends_with(kPackedSuffix);
  if (packed) bytes.remove_suffix(kPackedSuffix.size());
  StoredForm stored;
  try {
    stored = from_bytes<StoredForm>(bytes);
    const CacheSpec spec{
        .model = "any",
        .token_shard = {},
        .planes = {page_plane(stored.plane, stored.cells, interner.page_tokens())}};
    require_storable({&spec, 1}, interner.page_tokens());
  } catch (const Error&) {
    return std::nullopt;
  }
  const PartShape* shape = interner.intern(interner.intern(stored.plane), stored.cells);
  const bool all = stored.rows.empty();
  if (packed) shape = all ? shape->as_packed : nullptr;
  if (shape == nullptr || (!all && std::ssize(stored.rows) != shape->rows)) return std::nullopt;
  const auto is_filled = [&](std::uint32_t row) { return all || stored.rows[row] != 0; };
  PartForm form{.shape = shape, .rows = RowMask::where(shape->rows, is_filled)};
  if (form.rows.empty()) return std::nullopt;
  return form;
}

PartBytes::PartBytes(const HostPool& pool, std::uint32_t slot, const PartForm& form)
    : data_(pool.at(slot), form.shape->bytes) {
  if (form.rows.full()) return;
  const PartShape& shape = *form.shape;
  const auto heads = shape.cells.layers.size() * static_cast<std::size_t>(shape.cells.heads.size());
  const std::size_t head_bytes = shape.bytes / heads;
  const std::size_t cell_bytes = shape.row_bytes / heads;
  copy_.resize(shape.bytes + kTrailerBytes);
  for (const Range rows : form.rows.ranges()) {
    for (std::size_t head = 0; head < heads; ++head) {
      const std::size_t at = head * head_bytes + static_cast<std::size_t>(rows.start) * cell_bytes;
      std::memcpy(&copy_[at], &data_[at], static_cast<std::size_t>(rows.size()) * cell_bytes);
    }
  }
  data_ = std::span(copy_).first(shape.bytes);
}

}  // namespace kvferry::detail::store
