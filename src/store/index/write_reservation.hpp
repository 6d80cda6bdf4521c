#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "store/index/index.hpp"
#include "store/index/plane_demand.hpp"
#include "store/schema/store_service.hpp"

namespace kvferry::detail::store {

/// Rows of a part that one put may write.
struct Write {
  Page* page = nullptr;
  Part* part = nullptr;
  RowMask rows;
};

/// Claims for one put, page after page, the cells that no other has written or is writing.
class Claim {
 public:
  enum class Result : std::uint8_t { claimed, no_room, busy };

  /// The claims of puts that began before `stalled_before` keep nobody out.
  Claim(Index& index, std::span<const Need> needs, Range tokens, Time stalled_before);

  /// All that it needs of a held page, or nothing.
  Result add(Page& page, std::int64_t position);

  /// After `no_room`: if the pool has room in pieces, has it cut later parts by layers into twice
  /// as many. Evicting until one run is free could otherwise empty most of the pool.
  bool cut_finer();

  std::vector<Write> writes;
  std::vector<Extent> extents;
  std::vector<Part*> outdated;  ///< The tier must forget these, which are about to change.

 private:
  struct Wish {
    std::uint32_t plane = 0;
    const Shape* shape = nullptr;
    RowMask rows;
    bool all_rows = true;   ///< That the rank has of the page.
    Part* begun = nullptr;  ///< A part of that shape in the pool, which lacks these rows.
    std::optional<std::uint32_t> slot{};
  };

  [[nodiscard]] bool stalled(const Part& part) const;
  void add_wishes(Page& page, std::uint32_t plane, const RowMask& rows);
  void add_wish(Page& page, Wish wish);
  bool allocate();
  void grant(Page& page, std::int64_t position, const Wish& wish);

  Index* index_;
  std::span<const Need> needs_;
  Range tokens_;
  Time stalled_before_;
  Time now_ = Clock::now();
  std::vector<const Shape*> whole_;  ///< For each need.
  std::size_t cuts_ = 1;
  std::vector<Wish> wishes_;
  std::map<const Shape*, std::size_t> last_extent_;
};

/// Ends a put's writes. Returns their bytes.
std::uint64_t end_writes(Index& index, std::span<const Write> writes, bool written);

}  // namespace kvferry::detail::store
