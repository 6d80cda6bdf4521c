#include "store/tier/record_label.hpp"

#include <iterator>
#include <utility>
#include <vector>

#include "store/schema/checks.hpp"

namespace kvferry::detail::store {
namespace {

/// docs/store-format.md specifies these fields and their order.
struct RecordLabel {
  std::string model;
  std::string key;
  std::uint32_t position = 0;
  std::uint64_t parent_hash = 0;
  PlaneKind plane;
  CellRect cells;
  std::vector<std::uint8_t> rows{};  ///< 1 for each filled row. Empty if all are filled.
};

auto fields(MaybeConst<RecordLabel> auto& x) {
  return std::tie(x.model, x.key, x.position, x.parent_hash, x.plane, x.cells, x.rows);
}

}  // namespace

std::string label_of(const Page& page, const Part& part) {
  RecordLabel label{.model = page.model->name,
                    .key = page.key,
                    .position = page.position,
                    .parent_hash = page.parent_hash,
                    .plane = *part.shape->plane,
                    .cells = part.shape->cells};
  for (std::uint32_t row = 0; !part.filled.full() && std::cmp_less(row, part.shape->rows); ++row) {
    label.rows.push_back(part.filled.contains(row) ? 1 : 0);
  }
  return to_bytes(label);
}

Page* index_record(PageIndex& index, const Tier::Record& record) {
  Interner& interner = index.interner;
  RecordLabel label;
  try {
    label = from_bytes<RecordLabel>(record.label);
    const CacheSpec spec{.model = label.model,
                         .token_shard = {},
                         .planes = {page_plane(label.plane, label.cells, interner.page_tokens())}};
    require_storable({&spec, 1}, interner.page_tokens());
  } catch (const Error&) {
    return nullptr;
  }
  const PartShape* shape = interner.intern(interner.intern(label.plane), label.cells);
  const bool all = label.rows.empty();
  if (shape->bytes != record.data_bytes || (!all && std::ssize(label.rows) != shape->rows)) {
    return nullptr;
  }
  const RowMask rows =
      all ? RowMask::all(shape->rows)
          : RowMask::where(shape->rows, [&](std::uint32_t row) { return label.rows[row] != 0; });
  if (rows.empty()) return nullptr;
  Page& page = index.pages.find_or_add(interner.intern(label.model), label.key, label.position);
  page.parent_hash = label.parent_hash;
  page.parts.push_back({.shape = shape, .record_id = record.id, .filled = rows, .reserved = rows});
  index.refresh_page(page);
  return &page;
}

}  // namespace kvferry::detail::store
