// The resolve kernel: assigns slots to the rows that one request wants, and lists the rows that are
// missing. One block handles a request, so latency is set by the instruction count.
#pragma once

#include "sparse/cuda/block.cuh"

namespace kvferry::detail::sparse {

// NOLINTBEGIN(*-avoid-c-arrays): std::array's members are not device functions.

constexpr std::uint32_t kResolveThreads = 1024;

struct alignas(16) ResolveCounts {
  /// For each warp: empty slots in the low 16 bits, and cold slots in the high 16 bits.
  std::uint32_t warp_kinds[kWarpSize];
  std::uint32_t zone_misses[kMaxZones];
  std::uint32_t zone_next[kMaxZones];
  std::uint32_t misses;
  RowRange rows;
};

inline std::size_t resolve_shared_bytes(ProbeSequence probes, std::uint32_t slots,
                                        std::uint32_t wanted) {
  return sizeof(ResolveCounts) + 6 * std::size_t{probes.size()} + 3 * (std::size_t{slots} + 3) +
         2 * std::size_t{wanted};
}

/// Resolves one request. Each thread handles 4 * `Quads` of the seat's slots, and as many positions
/// of the LRU order. A slot is empty, hit (its row is wanted) or cold (its row is not).
template <std::uint32_t Quads>
class RequestResolver {
 public:
  __device__ __forceinline__ RequestResolver(const FetchCall& fetch, std::byte* shared)
      : fetch_(fetch),
        probes_(fetch.probes),
        counts_(*reinterpret_cast<ResolveCounts*>(shared)),
        rows_(reinterpret_cast<std::uint32_t*>(&counts_ + 1)),
        slots_(reinterpret_cast<std::uint16_t*>(rows_ + probes_.size())),
        ranked_(slots_ + probes_.size()),
        kinds_(reinterpret_cast<std::uint8_t*>(ranked_ + fetch.pitch())),
        entries_(reinterpret_cast<std::uint16_t*>(kinds_ + fetch.pitch())) {}

  __device__ __forceinline__ void run() {
    prefetch();
    clear();
    __syncthreads();
    await_earlier_kernels();
    let_next_kernel_start();

    // Insert the wanted rows into the hash table while the seat's lists are loading.
    const std::int64_t seat = fetch_.seat(request());
    const bool exists = fetch_.exists(seat);
    if (exists) load_lists(seat);
    const bool padding = !load_length();
    list_wanted();
    const bool unserved = padding || seat_taken_earlier(fetch_, request(), seat, kResolveThreads);
    if (__syncthreads_or(static_cast<int>(unserved)) != 0 || !exists) {
      write_results();
      write_miss_ranges();
      return;
    }
    first_row_ = static_cast<std::uint32_t>(seat) * fetch_.slots;

    // Look up each slot's row, to classify the slot as empty, cold or hit.
    find_kinds();
    __syncthreads();

    // Stably sort the slots: empty first, then cold, then hit.
    count_kinds();
    const bool missing = __syncthreads_or(static_cast<int>(any_missing())) != 0;
    rank_slots();
    __syncthreads();

    // Missing rows take the first slots of that order, which then become the most recently used.
    if (missing) {
      assign_miss_slots();
      __syncthreads();
    }
    const std::uint32_t misses = counts_.misses;
    write_results();
    write_miss_ranges();
    store_order(misses);
    if (misses == 0) return;

    // List the misses, grouped by zone.
    __syncthreads();
    list_misses();
  }

 private:
  static constexpr std::uint32_t kNoSlot = 0xFFFF;
  // Set in `entries_` for exactly one of the indices that name a row: the one that inserted the
  // row.
  static constexpr std::uint32_t kOwner = 0x8000;
  static constexpr std::uint32_t kPadding = 0x7FFE;
  static constexpr std::uint32_t kOutOfRange = 0x7FFF;
  static_assert(kMaxWanted < 1U << ProbeSequence::kMaxBits &&
                1U << ProbeSequence::kMaxBits <= kPadding);
  static constexpr std::uint32_t kHit = 0;
  static constexpr std::uint32_t kEmpty = 1;
  static constexpr std::uint32_t kCold = 2;

  static __device__ __forceinline__ std::uint32_t request() { return blockIdx.x; }

  /// Calls `visit(quad, first)` for each of this thread's groups of four slots, or of four
  /// positions in the LRU order. `first` is the number of the group's first element.
  template <typename Visit>
  __device__ __forceinline__ void for_each_quad(const Visit& visit) const {
#pragma unroll
    for (std::uint32_t quad = 0; quad < Quads; ++quad) {
      const std::uint32_t first = 4 * (threadIdx.x * Quads + quad);
      if (first < fetch_.slots) visit(quad, first);
    }
  }

  /// Calls `visit(slot, kind)` for this thread's part of the LRU order.
  template <typename Visit>
  __device__ __forceinline__ void for_each_in_order(const Visit& visit) const {
    for_each_quad([&](std::uint32_t quad, std::uint32_t) {
      const uint2 four = order_[quad];
      const std::uint32_t slots[] = {four.x & 0xFFFFU, four.x >> 16U, four.y & 0xFFFFU,
                                     four.y >> 16U};
#pragma unroll
      for (const std::uint32_t slot : slots) visit(slot, std::uint32_t{kinds_[slot]});
    });
  }

  template <typename Visit>
  __device__ __forceinline__ void for_each_place(const Visit& visit) const {
#pragma unroll 1
    for (std::uint32_t place = threadIdx.x; place < fetch_.wanted(); place += kResolveThreads)
      visit(place);
  }

  /// An earlier kernel may still change the request's seat, so this prefetch is only a hint.
  __device__ __forceinline__ void prefetch() const {
    const std::int64_t seat = fetch_.seat(request());
    if (!fetch_.exists(seat)) return;
    const SeatLists lists = fetch_.lists(fetch_.selection, seat);
    for_each_quad([&](std::uint32_t, std::uint32_t first) {
      prefetch_to_l2(lists.rows + first);
      prefetch_to_l2(lists.order + first);
    });
  }

  __device__ __forceinline__ void clear() {
    // Clears the hash table's `rows_` and `slots_`, which are adjacent.
    for (std::uint32_t i = threadIdx.x; i < probes_.size() * 6 / 16; i += kResolveThreads)
      reinterpret_cast<uint4*>(rows_)[i] = make_uint4(kNone, kNone, kNone, kNone);
    if (threadIdx.x < kMaxZones) counts_.zone_misses[threadIdx.x] = 0;
    if (threadIdx.x == 0) counts_.misses = 0;
  }

  __device__ __forceinline__ void load_lists(std::int64_t seat) {
    lists_ = fetch_.lists(fetch_.selection, seat);
    for_each_quad([&](std::uint32_t quad, std::uint32_t first) {
      slot_rows_[quad] = *reinterpret_cast<const uint4*>(lists_.rows + first);
      order_[quad] = *reinterpret_cast<const uint2*>(lists_.order + first);
    });
  }

  __device__ __forceinline__ void list_wanted() {
    if (!fetch_.dense) {
      for_each_place([&](std::uint32_t place) {
        insert(place,
               static_cast<std::int32_t>(clamp(fetch_.index(request(), place), -2, INT32_MAX)));
      });
      return;
    }
    const std::int32_t* indices = static_cast<const std::int32_t*>(fetch_.indices.data) +
                                  fetch_.first_row(request()) * fetch_.indices.row_stride;
#pragma unroll 1
    for (std::uint32_t place = threadIdx.x; place < fetch_.wanted(); place += 2 * kResolveThreads) {
      const std::uint32_t other = place + kResolveThreads;
      const std::int32_t first = indices[place];
      const std::int32_t second = indices[min(other, fetch_.wanted() - 1)];
      insert(place, first);
      if (other < fetch_.wanted()) insert(other, second);
    }
  }

  /// A row that may not be selected is inserted too, but never gets a slot.
  __device__ __forceinline__ void insert(std::uint32_t place, std::int32_t index) {
    std::uint32_t entry = index == -1 ? kPadding : kOutOfRange;
    if (index >= 0) {
      const auto row = static_cast<std::uint32_t>(index);
      entry = probes_.first(row);
      std::uint32_t found = 0;
#pragma unroll 1
      while ((found = atomicCAS(&rows_[entry], kNone, row)) != kNone && found != row)
        entry = probes_.next(entry);
      if (found == kNone) entry |= kOwner;
    }
    entries_[place] = static_cast<std::uint16_t>(entry);
  }

  /// Stores the rows that may be selected. Returns false, on thread 0 only, if the request is
  /// padding.
  __device__ __forceinline__ bool load_length() {
    if (threadIdx.x != 0) return true;
    const std::int64_t length = element(fetch_.lengths, request());
    counts_.rows = fetch_.selectable(length);
    return length > 0;
  }

  __device__ __forceinline__ std::uint32_t look_up(std::uint32_t slot, std::uint32_t row,
                                                   RowRange rows) {
    std::uint32_t entry = probes_.first(row);
    std::uint32_t found = 0;
#pragma unroll 1
    while ((found = rows_[entry]) != kNone && found != row) entry = probes_.next(entry);
    if (!rows.contains(found)) return row == kNone ? kEmpty : kCold;
    slots_[entry] = static_cast<std::uint16_t>(slot);
    return kHit;
  }

  __device__ __forceinline__ void find_kinds() {
    const RowRange rows = counts_.rows;
    for_each_quad([&](std::uint32_t quad, std::uint32_t first) {
      const uint4 four = slot_rows_[quad];
      std::uint32_t kinds = look_up(first, four.x, rows) | look_up(first + 1, four.y, rows) << 8U |
                            look_up(first + 2, four.z, rows) << 16U |
                            look_up(first + 3, four.w, rows) << 24U;
      // The slots that only pad the lists count as hit, so that they are never assigned.
      if (first + 4 > fetch_.slots) kinds &= (1U << 8 * (fetch_.slots - first)) - 1;
      *reinterpret_cast<std::uint32_t*>(kinds_ + first) = kinds;
    });
  }

  __device__ __forceinline__ void count_kinds() {
    std::uint32_t thread_kinds = 0;
    for_each_in_order(
        [&](std::uint32_t, std::uint32_t kind) { thread_kinds += kind * 0x8001U & 0x10001U; });
    const std::uint32_t sum = warp_scan(thread_kinds);
    if (lane_id() == kWarpSize - 1) counts_.warp_kinds[warp_id()] = sum;
    kinds_before_ = sum - thread_kinds;
  }

  __device__ __forceinline__ void rank_slots() {
    const std::uint32_t of_warp = counts_.warp_kinds[lane_id()];
    const std::uint32_t all = __reduce_add_sync(kAllLanes, of_warp);
    const std::uint32_t before =
        kinds_before_ + __reduce_add_sync(kAllLanes, lane_id() < warp_id() ? of_warp : 0);
    const std::uint32_t free = (all & 0xFFFFU) + (all >> 16U);
    if (threadIdx.x == 0) count(fetch_.counters->hits, fetch_.slots - free);
    std::uint32_t empty = before & 0xFFFFU;
    std::uint32_t cold = (all & 0xFFFFU) + (before >> 16U);
    std::uint32_t hit = free + 4 * Quads * threadIdx.x - empty - (before >> 16U);
    for_each_in_order([&](std::uint32_t slot, std::uint32_t kind) {
      const std::uint32_t if_free = kind == kEmpty ? empty : cold;
      ranked_[kind == kHit ? hit : if_free] = static_cast<std::uint16_t>(slot);
      empty += kind & kEmpty;
      cold += kind / kCold;
      hit += kind == kHit ? 1 : 0;
    });
  }

  [[nodiscard]] __device__ __forceinline__ bool is_missing(std::uint32_t entry) const {
    return entry >= kOwner && slots_[entry - kOwner] == kNoSlot;
  }

  [[nodiscard]] __device__ __forceinline__ bool any_missing() const {
    bool missing = false;
    for_each_place([&](std::uint32_t place) { missing |= is_missing(entries_[place]); });
    return missing;
  }

  /// Assigns a slot to each missing row. Afterwards, only the owners of misses have `kOwner` set,
  /// and their entries in `rows_` hold host rows.
  __device__ __forceinline__ void assign_miss_slots() {
    for_each_place([&](std::uint32_t place) {
      const std::uint32_t entry = entries_[place] & ~kOwner;
      const std::uint32_t host_row =
          is_missing(entries_[place]) && counts_.rows.contains(rows_[entry])
              ? fetch_.selection.host_row(fetch_.block_table, request(), rows_[entry])
              : kNone;
      if (host_row == kNone) {
        entries_[place] = static_cast<std::uint16_t>(entry);
        return;
      }
      const std::uint16_t slot = slots_[entry] = ranked_[atomicAdd(&counts_.misses, 1U)];
      lists_.rows[slot] = rows_[entry];
      rows_[entry] = host_row;
      atomicAdd(&counts_.zone_misses[fetch_.zone_rows.quotient(host_row)], 1U);
    });
  }

  __device__ __forceinline__ void write_results() const {
    std::uint32_t unresolved = 0;
    const auto result = [&](std::uint32_t place) {
      const std::uint32_t entry = entries_[place] & ~kOwner;
      const std::uint32_t slot = entry < kPadding ? slots_[entry] : kNoSlot;
      unresolved += slot == kNoSlot && entry != kPadding ? 1 : 0;
      return slot == kNoSlot ? -1 : static_cast<std::int32_t>(first_row_ + slot);
    };
    if (fetch_.dense) {
      std::int32_t* out = fetch_.out + fetch_.first_row(request()) * fetch_.out_stride;
      for_each_place([&](std::uint32_t place) { out[place] = result(place); });
    } else {
      for_each_place([&](std::uint32_t place) { fetch_.result(request(), place) = result(place); });
    }
    if (unresolved != 0 && !fetch_.is_padding(request()))
      count(fetch_.counters->out_of_range, unresolved);
  }

  __device__ __forceinline__ void write_miss_ranges() {
    if (warp_id() != 0) return;
    const std::uint32_t misses = counts_.zone_misses[lane_id()];
    const std::uint32_t first = counts_.zone_next[lane_id()] = warp_scan(misses) - misses;
    if (lane_id() == kWarpSize - 1) count(fetch_.counters->misses, first + misses);
    if (lane_id() >= fetch_.zones) return;
    fetch_.selection.miss_ranges[lane_id() * fetch_.requests + request()] = {
        .first = static_cast<std::uint16_t>(first), .count = static_cast<std::uint16_t>(misses)};
  }

  __device__ __forceinline__ void store_order(std::uint32_t misses) {
    // Rotates the order by `misses`. The unsigned minimum computes (place + misses) % pitch.
    const auto slot = [&](std::uint32_t place) -> std::uint32_t {
      return ranked_[min(place + misses, place + misses - fetch_.pitch())];
    };
    for_each_quad([&](std::uint32_t, std::uint32_t first) {
      *reinterpret_cast<uint2*>(lists_.order + first) = make_uint2(
          slot(first) | slot(first + 1) << 16U, slot(first + 2) | slot(first + 3) << 16U);
    });
  }

  __device__ __forceinline__ void list_misses() {
    Miss* misses = fetch_.selection.misses + std::size_t{request()} * fetch_.wanted();
    for_each_place([&](std::uint32_t place) {
      if (entries_[place] < kOwner) return;
      const std::uint32_t entry = entries_[place] - kOwner;
      const std::uint32_t zone = fetch_.zone_rows.quotient(rows_[entry]);
      misses[atomicAdd(&counts_.zone_next[zone], 1U)] = {.host_row = rows_[entry],
                                                         .hot_row = first_row_ + slots_[entry]};
    });
  }

  const FetchCall& fetch_;
  ProbeSequence probes_;
  ResolveCounts& counts_;
  std::uint32_t* rows_;  ///< The keys of the hash table of wanted rows.
  /// The hash table's values: the slot of each wanted row.
  std::uint16_t* slots_;
  /// The slots, sorted by kind.
  std::uint16_t* ranked_;
  std::uint8_t* kinds_;     ///< The kind of each slot.
  std::uint16_t* entries_;  ///< The table entry of each of the request's indices.
  SeatLists lists_{};
  uint4 slot_rows_[Quads] = {};
  uint2 order_[Quads] = {};
  std::uint32_t first_row_ = 0;
  std::uint32_t kinds_before_ = 0;  ///< Empty and cold slots in the warp's earlier lanes.
};

// NOLINTEND(*-avoid-c-arrays)

}  // namespace kvferry::detail::sparse
