#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "store/index/page_index.hpp"
#include "store/index/plane_demand.hpp"
#include "store/schema/store_service.hpp"

namespace kvferry::detail::store {

/// Rows of a part that one put may write.
struct ReservedWrite {
  Page* page = nullptr;
  Part* part = nullptr;
  RowMask rows;
};

/// Claims for one put, page after page, the cells that no other has written or is writing.
class WriteReservation {
 public:
  enum class Result : std::uint8_t { reserved, no_room, wait_for_io };

  /// The claims of puts that began before `stalled_before` keep nobody out.
  WriteReservation(PageIndex& index, std::span<const PlaneDemand> demands, Range tokens,
                   Time stalled_before);

  /// All that it needs of a held page, or nothing.
  Result add(Page& page, std::int64_t position);

  /// After `no_room`: if the pool has room in pieces, has it cut later parts by layers into twice
  /// as many. Evicting until one run is free could otherwise empty most of the pool.
  bool split_finer();

  std::vector<ReservedWrite> writes;
  std::vector<PartExtent> extents;
  std::vector<Part*> stale_records;  ///< The tier must forget these, which are about to change.

 private:
  struct PendingWrite {
    std::uint32_t plane = 0;
    const PartShape* shape = nullptr;
    RowMask rows;
    bool all_rows = true;      ///< That the rank has of the page.
    Part* existing = nullptr;  ///< A part of that shape in the pool, which lacks these rows.
    std::optional<std::uint32_t> slot{};
  };

  [[nodiscard]] bool stalled(const Part& part) const;
  void propose_plane(Page& page, std::uint32_t plane, const RowMask& rows);
  void propose(Page& page, PendingWrite pending);
  bool allocate_pending();
  void reserve(Page& page, std::int64_t position, const PendingWrite& pending);

  PageIndex* index_;
  std::span<const PlaneDemand> demands_;
  Range tokens_;
  Time stalled_before_;
  Time now_ = Clock::now();
  std::vector<const PartShape*> full_shapes_;  ///< For each need.
  std::size_t layer_splits_ = 1;
  std::vector<PendingWrite> pending_writes_;
  std::map<const PartShape*, std::size_t> last_extent_;
};

/// Ends a put's writes. Returns their bytes.
std::uint64_t end_writes(PageIndex& index, std::span<const ReservedWrite> writes, bool written);

}  // namespace kvferry::detail::store
