// Plans a put: chooses the cells to write and the parts to write them to, and reserves them.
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

/// Reserves for one put, page after page, the cells that no other put has written or is writing.
/// Call its methods only with the store's lock held.
class WriteReservation {
 public:
  /// Reservations made before `stalled_before` count as stalled, and do not block this one.
  WriteReservation(PageIndex& index, std::span<const PlaneDemand> demands,
                   const SpanSelection& selection, Time stalled_before);

  /// Reserves all that the put will write of `page`, which must be held, or else nothing of it.
  /// Returns false for lack of room: split finer or evict, and try again.
  bool add(Page& page, std::int64_t position);

  /// Call when `add` has failed. If the pool has enough free room but in short runs, splits later
  /// parts by layers into twice as many, and returns true. Evicting until one long run is free
  /// could otherwise empty most of the pool.
  bool split_finer();

  std::vector<ReservedWrite> writes;  ///< For `end_writes`.
  std::vector<PartExtent> extents;    ///< The same writes, for the client.

 private:
  /// A write to the current page. It is reserved only once all of the page's writes have room.
  struct PendingWrite {
    std::uint32_t plane = 0;
    const PartShape* shape = nullptr;
    RowMask rows;
    bool all_rows = true;                 ///< `rows` are all that the put has of the page.
    Part* existing = nullptr;             ///< A part of this shape in the pool, to add the rows to.
    std::optional<std::uint32_t> slot{};  ///< Otherwise, the room for a new part.
  };

  [[nodiscard]] bool stalled(const Part& part) const;
  /// Adds pending writes for the cells of one plane that no other put has reserved.
  void propose_plane(Page& page, std::uint32_t plane, const RowMask& rows);
  void propose(Page& page, PendingWrite pending);
  /// Adds a pending write of all rows of a new part, which is packed if it can be.
  void propose_whole(PendingWrite pending);
  /// Allocates room for all pending writes, or for none.
  bool allocate_pending();
  void reserve(Page& page, std::int64_t position, const PendingWrite& pending);

  PageIndex* index_;
  std::span<const PlaneDemand> demands_;
  Range tokens_;
  bool pack_;
  Time stalled_before_;
  Time now_ = Clock::now();
  std::vector<const PartShape*> full_shapes_;  ///< For each demand, a part with all its cells.
  std::size_t layer_splits_ = 1;               ///< Into how many parts a full write is split.
  std::vector<PendingWrite> pending_writes_;
  std::map<const PartShape*, std::size_t> last_extent_;  ///< An index into `extents`.
};

/// Ends a put's writes: their rows become filled if they were written, and free for other puts if
/// not. Returns the size of those rows in either case, without the parts that overflowed.
std::uint64_t end_writes(PageIndex& index, std::span<const ReservedWrite> writes,
                         const CopyOutcome& outcome);

}  // namespace kvferry::detail::store
