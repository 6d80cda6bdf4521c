// A set of rows within one page. page_region.hpp says why the layout's RowSet cannot serve.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "kvferry/spec.hpp"

namespace kvferry::detail::store {

/// Any subset of a page's rows. The usual cases, no rows and all rows, allocate no memory.
class RowMask {
 public:
  RowMask() = default;

  static RowMask all(std::int64_t rows) {
    RowMask mask;
    mask.rows_ = mask.count_ = static_cast<std::uint32_t>(rows);
    return mask;
  }

  /// The rows, out of `rows`, for which `selected(row)` is true.
  template <typename Predicate>
  static RowMask where(std::int64_t rows, const Predicate& selected) {
    RowMask mask;
    mask.rows_ = static_cast<std::uint32_t>(rows);
    for (std::uint32_t row = 0; row < mask.rows_; ++row) {
      mask.bits_.push_back(selected(row));
      mask.count_ += mask.bits_.back() ? 1U : 0U;
    }
    if (mask.empty() || mask.full()) mask.bits_ = std::vector<bool>();
    return mask;
  }

  [[nodiscard]] bool empty() const { return count_ == 0; }
  [[nodiscard]] bool full() const { return count_ > 0 && count_ == rows_; }
  [[nodiscard]] std::uint32_t count() const { return count_; }
  [[nodiscard]] bool contains(std::uint32_t row) const {
    return bits_.empty() ? full() : bits_[row];
  }
  /// Whether every row of `other` is in this mask.
  [[nodiscard]] bool covers(const RowMask& other) const {
    return full() || (count_ >= other.count_ && other.difference(*this).empty());
  }

  [[nodiscard]] bool intersects(const RowMask& other) const {
    return !empty() && !other.empty() && (full() || other.full() || !intersection(other).empty());
  }

  [[nodiscard]] RowMask intersection(const RowMask& other) const {
    if (other.full()) return *this;
    return where(rows_, [&](std::uint32_t row) { return contains(row) && other.contains(row); });
  }
  [[nodiscard]] RowMask union_with(const RowMask& other) const {
    if (empty() || other.full()) return other;
    return where(rows_, [&](std::uint32_t row) { return contains(row) || other.contains(row); });
  }
  [[nodiscard]] RowMask difference(const RowMask& other) const {
    if (other.empty()) return *this;
    if (other.full()) return {};
    return where(rows_, [&](std::uint32_t row) { return contains(row) && !other.contains(row); });
  }

  /// The rows as maximal ranges, ascending.
  [[nodiscard]] std::vector<Range> ranges() const {
    std::vector<Range> found;
    for (std::uint32_t row = 0; row < rows_; ++row) {
      if (!contains(row)) continue;
      if (found.empty() || std::cmp_less(found.back().stop, row))
        found.push_back({.start = row, .stop = row});
      ++found.back().stop;
    }
    return found;
  }

 private:
  std::uint32_t rows_ = 0;   ///< In the page.
  std::uint32_t count_ = 0;  ///< In the set.
  std::vector<bool> bits_;   ///< Empty if the set is empty or full.
};

}  // namespace kvferry::detail::store
