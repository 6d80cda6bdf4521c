#include "store/tier/label.hpp"

#include <iterator>
#include <utility>
#include <vector>

#include "store/schema/checks.hpp"

namespace kvferry::detail::store {
namespace {

/// As docs/store-format.md states it.
struct Label {
  std::string model;
  std::string key;
  std::uint32_t position = 0;
  std::uint64_t parent = 0;
  PlaneKind plane;
  Cells cells;
  std::vector<std::uint8_t> rows{};  ///< 1 for each that is filled. Empty: all are.
};

auto fields(Like<Label> auto& x) {
  return std::tie(x.model, x.key, x.position, x.parent, x.plane, x.cells, x.rows);
}

}  // namespace

std::string label_of(const Page& page, const Part& part) {
  Label label{.model = page.model->name,
              .key = page.key,
              .position = page.position,
              .parent = page.parent,
              .plane = *part.shape->plane,
              .cells = part.shape->cells};
  for (std::uint32_t row = 0; !part.filled.full() && std::cmp_less(row, part.shape->rows); ++row) {
    label.rows.push_back(part.filled.has(row) ? 1 : 0);
  }
  return to_bytes(label);
}

Page* add_record(Index& index, const Tier::Record& record) {
  Catalogue& catalogue = index.catalogue;
  Label label;
  try {
    label = from_bytes<Label>(record.label);
    const CacheSpec spec{.model = label.model,
                         .token_shard = {},
                         .planes = {page_plane(label.plane, label.cells, catalogue.page_tokens())}};
    require_storable({&spec, 1}, catalogue.page_tokens());
  } catch (const Error&) {
    return nullptr;
  }
  const Shape* shape = catalogue.add(catalogue.add(label.plane), label.cells);
  const bool all = label.rows.empty();
  if (shape->bytes != record.data_bytes || (!all && std::ssize(label.rows) != shape->rows)) {
    return nullptr;
  }
  const RowMask rows =
      all ? RowMask::all(shape->rows)
          : RowMask::where(shape->rows, [&](std::uint32_t row) { return label.rows[row] != 0; });
  if (rows.empty()) return nullptr;
  Page& page = index.pages.find_or_add(catalogue.add(label.model), label.key, label.position);
  page.parent = label.parent;
  page.parts.push_back({.shape = shape, .record = record.id, .filled = rows, .claimed = rows});
  index.settle(page);
  return &page;
}

}  // namespace kvferry::detail::store
