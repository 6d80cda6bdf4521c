#include "store/index/coverage.hpp"

#include <algorithm>
#include <iterator>
#include <optional>

namespace kvferry::detail::store {
namespace {

bool serves(const Part& part, const Need& need, const RowMask& rows) {
  return part.shape->plane == need.kind && part.filled.meets(rows);
}

/// With `by_full_parts`, only those count.
bool covers(const Page* page, const Need& need, const RowMask& rows, bool by_full_parts = false) {
  if (rows.empty()) return true;
  if (page == nullptr) return false;
  std::vector<Patch> open{{.cells = need.cells, .rows = rows}};
  for (const Part& part : page->parts) {
    if (part.shape->plane != need.kind || (by_full_parts && !part.filled.full())) continue;
    carve(open, part.shape->cells, part.filled);
  }
  return open.empty();
}

Range tokens_of(std::size_t pages, const Need& need) {
  return {.start = 0, .stop = static_cast<std::int64_t>(pages) * need.page_tokens};
}

/// Leaves anchored planes aside.
std::size_t ordinary_prefix(std::span<Page* const> chain, std::span<const Need> needs) {
  // A request's pages mostly have equal parts, so that one check stands for all of them.
  std::optional<std::uint64_t> complete;
  for (std::size_t i = 0; i < chain.size(); ++i) {
    const Page* page = chain[i];
    if (page != nullptr && page->signature == complete) continue;
    const auto whole = [&](const Need& need) {
      return need.anchored() || covers(page, need, RowMask::all(need.page_rows()), true);
    };
    const auto enough = [&](const Need& need) {
      const auto position = static_cast<std::int64_t>(i);
      return need.anchored() || covers(page, need, need.rows(tokens_of(i + 1, need), position));
    };
    if (page != nullptr && std::ranges::all_of(needs, whole)) {
      complete = page->signature;
    } else if (!std::ranges::all_of(needs, enough)) {
      return i;
    }
  }
  return chain.size();
}

/// If a hit cannot end with `prefix`, a shorter length that it might have; otherwise its own.
std::size_t anchor(std::span<Page* const> prefix, const Need& need) {
  const Range tokens = tokens_of(prefix.size(), need);
  const Range pages = need.pages(tokens);
  for (std::int64_t page = pages.stop; page-- > pages.start;) {
    const auto position = static_cast<std::size_t>(page);
    // Any shorter prefix that still has this page needs at least the same rows of it.
    if (!covers(prefix[position], need, need.rows(tokens, page))) return position;
  }
  return prefix.size();
}

bool overlap(const Cells& a, const Cells& b) {
  return std::max(a.heads.start, b.heads.start) < std::min(a.heads.stop, b.heads.stop) &&
         std::ranges::any_of(
             a.layers, [&](int id) { return std::ranges::binary_search(b.layers, id); });
}

/// Builds one plane's extents, page after page.
class Reading {
 public:
  Reading(const Need& need, std::uint32_t plane, std::vector<Extent>& extents)
      : need_(&need), plane_(plane), extents_(&extents) {}

  void add(const Page* page, std::int64_t position, const RowMask& rows) {
    parts_.clear();
    if (page != nullptr && !rows.empty()) {
      for (const Part& part : page->parts) {
        if (part.slot && serves(part, *need_, rows)) parts_.push_back(&part);
      }
    }
    // Pages that have equal parts, in whatever order they got them, continue the same extents.
    std::ranges::sort(parts_, {}, [](const Part* part) { return part->shape->tag; });
    const bool plain =
        std::ranges::all_of(parts_, [&](const Part* part) { return part->filled.covers(rows); });
    const bool was_plain = std::exchange(plain_, plain);
    if (picks_.empty() || !plain || !was_plain ||
        !std::ranges::equal(parts_, shapes_, {}, &Part::shape)) {
      picks_.clear();
      if (!rows.empty()) pick(position, rows);
    }
    for (const auto& [part, extent] : picks_)
      (*extents_)[extent].slots.push_back(*parts_[part]->slot);
  }

 private:
  void pick(std::int64_t position, const RowMask& rows) {
    shapes_.clear();
    std::vector<Patch> open{{.cells = need_->cells, .rows = rows}};
    for (const Part* part : parts_) {
      for (Patch& taken : carve(open, part->shape->cells, part->filled)) {
        picks_.emplace_back(shapes_.size(), extents_->size());
        extents_->push_back({.plane = plane_,
                             .stored = part->shape->cells,
                             .moved = std::move(taken.cells),
                             .first_page = position});
        if (taken.rows.count() < rows.count()) extents_->back().rows = taken.rows.stretches();
      }
      shapes_.push_back(part->shape);
    }
    if (open.empty()) return;
    fail(ErrorCode::mismatch, "the hit lacks plane '", need_->spec->name, "', layer ",
         open[0].cells.layers[0], ", head ", open[0].cells.heads.start, " in page ", position,
         need_->anchored() ? "; with state or a window, restore up to the hit's end, and" : ";",
         " look up with the spec of every cache that restores");
  }

  const Need* need_;
  std::uint32_t plane_;
  std::vector<Extent>* extents_;
  std::vector<const Part*> parts_;
  bool plain_ = false;                ///< Each of those has all the rows.
  std::vector<const Shape*> shapes_;  ///< Of the parts that `picks_` was made for.
  std::vector<std::pair<std::size_t, std::size_t>> picks_;  ///< A part, and its extent.
};

}  // namespace

std::size_t hit_pages(std::span<Page* const> chain, std::span<const Need> needs) {
  chain = chain.first(ordinary_prefix(chain, needs));
  for (std::size_t before = chain.size() + 1; chain.size() < before;) {
    before = chain.size();
    for (const Need& need : needs) {
      if (need.anchored()) chain = chain.first(anchor(chain, need));
    }
  }
  // A context-parallel rank may need nothing of the first pages, but that alone is no hit.
  return std::ranges::count(chain, nullptr) == std::ssize(chain) ? 0 : chain.size();
}

std::vector<std::pair<std::size_t, Part*>> absent_parts(std::span<Page* const> prefix,
                                                        std::span<const Need> needs) {
  std::vector<std::pair<std::size_t, Part*>> absent;
  for (std::size_t i = 0; i < prefix.size(); ++i) {
    if (prefix[i] == nullptr || prefix[i]->absent == 0) continue;
    for (Part& part : prefix[i]->parts) {
      const auto wants = [&](const Need& need) {
        if (part.shape->plane != need.kind) return false;
        const RowMask rows =
            need.rows(tokens_of(prefix.size(), need), static_cast<std::int64_t>(i));
        return serves(part, need, rows) && overlap(need.cells, part.shape->cells);
      };
      if (!part.slot && std::ranges::any_of(needs, wants)) absent.emplace_back(i, &part);
    }
  }
  return absent;
}

std::vector<Extent> extents_to_read(const Chain& chain, std::span<const Need> needs, Range tokens) {
  std::vector<Extent> extents;
  for (std::uint32_t plane = 0; plane < needs.size(); ++plane) {
    const Need& need = needs[plane];
    const Range pages = need.pages(tokens);
    require_match(!need.spec->state || pages.size() == 1, "plane '", need.spec->name,
                  "': state is stored as of a page's end, but the tokens stop at ", tokens.stop);
    Reading reading(need, plane, extents);
    for (std::int64_t page = pages.start; page < pages.stop; ++page) {
      reading.add(chain[static_cast<std::size_t>(page)], page, need.rows(tokens, page));
    }
  }
  return extents;
}

}  // namespace kvferry::detail::store
