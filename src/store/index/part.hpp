// A part, and the list of a page's parts.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <ranges>
#include <utility>

#include "runtime/clock.hpp"
#include "store/index/interner.hpp"
#include "store/schema/row_mask.hpp"

namespace kvferry::detail::store {

/// Where a part's bytes are, from the nearest to the farthest.
enum class Place : std::uint8_t { pool, disk, cluster };

/// What a part has last added to the counts of its page and its model.
struct PartCounts {
  bool resident = false;
  bool readable = false;  ///< In the pool, with some rows filled.
  bool absent = false;
  bool full = false;
  bool unsaved = false;
  bool only_in_cluster = false;
  std::uint64_t disk_bytes = 0;
};

/// One plane's cells of one page, as one rank put them. A part has room for all rows of the page,
/// so that context-parallel ranks, or the chunks of a prefill, can fill one part together.
struct Part {
  const PartShape* shape = nullptr;
  std::optional<std::uint32_t> slot{};  ///< The first slot, if the part is in the pool.
  std::uint32_t writers = 0;            ///< The number of open writes to the part.
  std::uint64_t record_id = 0;          ///< The part's record on disk, or 0.
  std::uint64_t record_bytes = 0;       ///< What that record takes of the disk's capacity.
  RowMask filled{};                     ///< Rows whose put has finished.
  RowMask reserved{};                   ///< Rows that are filled or being written on this host.
  Time reserved_at{};                   ///< When `writers` last rose from 0.
  Time shared_at{};  ///< When the cluster was last asked whether it has the part.
  /// A lookup has found the part in the cluster. The index forgets that with the page's last hold.
  bool only_in_cluster = false;
  bool loading = false;  ///< A tier is reading the part into the pool.
  /// A lookup has stopped waiting for the part, so a put should not count on it.
  bool overdue = false;
  PartCounts counted{};

  [[nodiscard]] Place place() const {
    if (slot) return Place::pool;
    return only_in_cluster ? Place::cluster : Place::disk;
  }
};

/// A page's parts by their first layer, so that a put of one layer need not look at all others.
/// A part keeps its address until it is removed.
class PartList {
 public:
  [[nodiscard]] bool empty() const { return parts_.empty(); }
  [[nodiscard]] auto all() { return std::views::values(parts_); }
  [[nodiscard]] auto all() const { return std::views::values(parts_); }
  /// Some parts, among which are all that have a layer of `cells`.
  [[nodiscard]] auto near(const CellRect& cells) { return near(parts_, cells, widest_); }
  [[nodiscard]] auto near(const CellRect& cells) const { return near(parts_, cells, widest_); }

  Part& add(Part part) {
    const int first = part.shape->cells.layers.front();
    widest_ = std::max(widest_, part.shape->cells.layers.back() - first);
    return parts_.emplace(first, std::move(part))->second;
  }

  void remove(const Part& part) {
    auto each = parts_.lower_bound(part.shape->cells.layers.front());
    while (&each->second != &part) ++each;
    parts_.erase(each);
  }

 private:
  template <typename Parts, typename Range = std::ranges::subrange<std::ranges::iterator_t<Parts>>>
  static std::ranges::values_view<Range> near(Parts& parts, const CellRect& cells, int widest) {
    return std::views::values(Range(parts.lower_bound(cells.layers.front() - widest),
                                    parts.upper_bound(cells.layers.back())));
  }

  std::multimap<int, Part> parts_;
  int widest_ = 0;  ///< The greatest distance from a part's first layer to its last.
};

}  // namespace kvferry::detail::store
