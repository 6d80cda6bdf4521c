// The resolve kernel: assigns slots to the rows that one request wants, and lists the rows that are
// missing. One block handles a request, so latency is set by the instruction count.
#pragma once

#include <type_traits>

#include "sparse/cuda/block.cuh"
#include "sparse/cuda/wanted_rows.cuh"

namespace kvferry::detail::sparse {

// NOLINTBEGIN(*-avoid-c-arrays): std::array's members are not device functions.

constexpr std::uint32_t kResolveThreads = 1024;

// A warp scans the warps' counts, and the zones', with one lane for each.
static_assert(kResolveThreads == kWarpSize * kWarpSize && kMaxZones == kWarpSize);

/// Resolves one request. Each thread handles 4 * `Quads` positions of the seat's LRU order. A slot
/// is empty, hit (its row is wanted) or cold (its row is not). `Dense` needs `FetchCall::dense`.
template <std::uint32_t Quads, bool Dense, std::uint32_t BucketBits = 13>
class RequestResolver {
 public:
  static std::size_t shared_bytes(std::uint32_t slots, std::uint32_t wanted) {
    return slot_rows_offset(wanted) + sizeof(uint4) * ((slots + 3) / 4);
  }

  __device__ __forceinline__ RequestResolver(const FetchCall& fetch, std::byte* shared)
      : fetch_(fetch),
        shared_(*reinterpret_cast<Shared*>(shared)),
        places_(shared_.wanted.places()),
        slot_rows_(reinterpret_cast<std::uint32_t*>(shared + slot_rows_offset(fetch.wanted()))) {}

  __device__ __forceinline__ void run() {
    shared_.wanted.template clear<kResolveThreads>();
    if (threadIdx.x < kMaxZones) shared_.zone_misses[threadIdx.x] = 0;
    await_earlier_kernels();
    let_next_kernel_start();

    if (!load_request()) {
      start_zones();
      write_other_results();
      return;
    }
    find_hits();
    __syncthreads();

    write_hits_and_count_misses();
    rank_slots();
    __syncthreads();

    // Missing rows take the first of the ranked slots, which then become the most recently used.
    const std::uint32_t misses = start_zones();
    if (has_others_) write_other_results();
    store_order(misses);
  }

 private:
  /// The start of a block's shared memory. The places follow it, and then a word for each slot.
  struct Shared {
    /// For each warp: empty slots in the low 16 bits, and cold slots in the high 16 bits.
    std::uint32_t warp_kinds[kWarpSize];
    std::uint32_t zone_misses[kMaxZones];
    /// Where each zone's misses start in the list. Each warp has a copy, which saves a barrier.
    std::uint16_t zone_starts[kResolveThreads / kWarpSize][kMaxZones];
    RowRange selectable;
    WantedRows<BucketBits> wanted;
  };

  // The state of a place is an outcome, plus a number below kMaxSlots.
  static constexpr std::uint32_t kHit = 0;               ///< With the row's slot.
  static constexpr std::uint32_t kRepeat = kMaxSlots;    ///< With the place that `find` gives.
  static constexpr std::uint32_t kMiss = 2 * kMaxSlots;  ///< With its number in its zone.
  static constexpr std::uint32_t kUnresolved = 3 * kMaxSlots;
  static constexpr std::uint32_t kNotFoundYet = kUnresolved + 1;
  static_assert(kMaxWanted <= kMaxSlots && kNotFoundYet <= UINT16_MAX);
  // What a slot adds to a word of `warp_kinds`.
  static constexpr std::uint32_t kEmpty = 1;
  static constexpr std::uint32_t kCold = 1U << 16U;

  /// Aligned to 16 B.
  static KVFERRY_HOST_DEVICE std::uint32_t slot_rows_offset(std::uint32_t wanted) {
    return static_cast<std::uint32_t>(sizeof(Shared) + 2 * sizeof(Place) * ((wanted + 1) / 2));
  }

  static __device__ __forceinline__ std::uint32_t outcome_of(std::uint32_t state) {
    return state & ~(kMaxSlots - 1);
  }
  static __device__ __forceinline__ std::uint32_t request() { return blockIdx.x; }

  /// The slots, stably sorted: empty first, then cold, then hit. They overwrite `slot_rows_`.
  [[nodiscard]] __device__ __forceinline__ std::uint16_t* ranked() const {
    return reinterpret_cast<std::uint16_t*>(slot_rows_);
  }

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

  /// Calls `visit(slot, number)` for this thread's part of the LRU order.
  template <typename Visit>
  __device__ __forceinline__ void for_each_in_order(const Visit& visit) const {
    for_each_quad([&](std::uint32_t quad, std::uint32_t) {
      const uint2 four = order_[quad];
      const std::uint32_t slots[] = {four.x & 0xFFFFU, four.x >> 16U, four.y & 0xFFFFU,
                                     four.y >> 16U};
#pragma unroll
      for (std::uint32_t i = 0; i < 4; ++i) visit(slots[i], 4 * quad + i);
    });
  }

  template <typename Visit>
  __device__ __forceinline__ void for_each_place(const Visit& visit) const {
#pragma unroll 1
    for (std::uint32_t place = threadIdx.x; place < fetch_.wanted(); place += kResolveThreads)
      visit(place);
  }

  /// kNone for an index of -1, and another row that is never selectable for any other invalid one.
  [[nodiscard]] __device__ __forceinline__ std::uint32_t load_row(std::uint32_t place) const {
    place = min(place, fetch_.wanted() - 1);
    if constexpr (Dense) {
      const auto* rows = static_cast<const std::uint32_t*>(fetch_.indices.data);
      return (rows + fetch_.first_row(request()) * fetch_.indices.row_stride)[place];
    }
    return static_cast<std::uint32_t>(clamp(fetch_.index(request(), place), -2, INT32_MAX));
  }

  [[nodiscard]] __device__ __forceinline__ std::int32_t& result(std::uint32_t place) const {
    if constexpr (Dense)
      return (fetch_.out + fetch_.first_row(request()) * fetch_.out_stride)[place];
    return fetch_.result(request(), place);
  }

  /// Starts the usual loads before it uses any. Ends with a barrier, and returns whether the
  /// request is served.
  __device__ __forceinline__ bool load_request() {
    std::uint32_t early_rows[2];
#pragma unroll
    for (std::uint32_t i = 0; i < 2; ++i)
      early_rows[i] = load_row(threadIdx.x + i * kResolveThreads);
    const std::int64_t seat = fetch_.seat(request());
    const bool exists = fetch_.exists(seat);
    first_row_ = static_cast<std::uint32_t>(seat) * fetch_.slots;
    lists_ = fetch_.lists(fetch_.selection, exists ? seat : 0);
    uint4 slot_rows[Quads] = {};
    for_each_quad([&](std::uint32_t quad, std::uint32_t first) {
      slot_rows[quad] = *reinterpret_cast<const uint4*>(lists_.rows + first);
      order_[quad] = *reinterpret_cast<const uint2*>(lists_.order + first);
    });
    prefetch_block_table();
    const bool is_padding = threadIdx.x == kResolveThreads - 1 && !load_length();
    const bool is_taken = seat_taken_earlier(fetch_, request(), seat, kResolveThreads);
    const bool is_served =
        __syncthreads_or(static_cast<int>(is_padding || is_taken)) == 0 && exists;

    const RowRange selectable = is_served ? shared_.selectable : RowRange{};
#pragma unroll
    for (std::uint32_t i = 0; i < 2; ++i)
      insert(threadIdx.x + i * kResolveThreads, early_rows[i], selectable);
#pragma unroll 1
    for (std::uint32_t first = 2 * kResolveThreads; first < fetch_.wanted();
         first += kResolveThreads)
      insert(first + threadIdx.x, load_row(first + threadIdx.x), selectable);
    for_each_quad([&](std::uint32_t quad, std::uint32_t first) {
      *reinterpret_cast<uint4*>(slot_rows_ + first) = slot_rows[quad];
    });
    __syncthreads();
    return is_served;
  }

  __device__ __forceinline__ void prefetch_block_table() const {
    constexpr std::uint32_t kLineBytes = 128;
    const Integers& table = fetch_.block_table;
    const std::uint32_t offset = threadIdx.x * kLineBytes;
    const auto row_bytes = static_cast<std::uint32_t>(table.columns * table.item_bytes);
    if (offset >= row_bytes) return;
    prefetch_to_l2(static_cast<const std::byte*>(table.data) +
                   request() * table.row_stride * table.item_bytes + offset);
  }

  /// Returns false if the request is padding.
  [[nodiscard]] __device__ __forceinline__ bool load_length() const {
    const std::int64_t length = element(fetch_.lengths, request());
    shared_.selectable = fetch_.selectable(length);
    return length > 0;
  }

  /// All threads must call it. A place that repeats its neighbour's row is not linked, or else
  /// indices that are padded with one row would make a list that takes long to search.
  __device__ __forceinline__ void insert(std::uint32_t place, std::uint32_t row,
                                         RowRange selectable) const {
    const bool repeats = __shfl_up_sync(kAllLanes, row, 1) == row && lane_id() != 0;
    if (place >= fetch_.wanted()) return;
    Place entry{.row = row, .next = 0, .state = kUnresolved};
    if (selectable.contains(row)) {
      entry.state = kNotFoundYet;
      if (!repeats) entry.next = shared_.wanted.link(place, row);
    }
    places_[place] = entry;
  }

  /// Looks up each slot's row, and counts the empty and the cold slots.
  __device__ __forceinline__ void find_hits() {
    std::uint32_t own = 0;
    for_each_in_order([&](std::uint32_t slot, std::uint32_t number) {
      const std::uint32_t row = slot_rows_[slot];
      const std::uint32_t place = shared_.wanted.find(row);
      if (place != kNoPlace) places_[place].state = static_cast<std::uint16_t>(kHit + slot);
      // The slots that only pad the lists count as hit, so that they are never assigned.
      const bool is_free = place == kNoPlace && slot < fetch_.slots;
      const std::uint32_t if_free = row == kNone ? kEmpty : kCold;
      own += kinds_[number] = is_free ? if_free : 0;
    });
    const std::uint32_t sum = warp_scan(own);
    if (lane_id() == kWarpSize - 1) shared_.warp_kinds[warp_id()] = sum;
    kinds_before_ = sum - own;
  }

  __device__ __forceinline__ void write_hits_and_count_misses() {
    for_each_place([&](std::uint32_t place) {
      const std::uint32_t state = places_[place].state;
      if (outcome_of(state) == kHit) {
        result(place) = static_cast<std::int32_t>(first_row_ + state);
        return;
      }
      has_others_ = true;
      if (state == kNotFoundYet)
        places_[place].state = static_cast<std::uint16_t>(state_without_slot(place));
    });
  }

  [[nodiscard]] __device__ __forceinline__ std::uint32_t state_without_slot(
      std::uint32_t place) const {
    const std::uint32_t row = places_[place].row;
    const std::uint32_t first = shared_.wanted.find(row);
    if (first != place) return kRepeat + first;
    const std::uint32_t source = host_row(row);
    if (source == kNone) return kUnresolved;
    return kMiss + atomicAdd(&shared_.zone_misses[fetch_.zone_rows.quotient(source)], 1U);
  }

  [[nodiscard]] __device__ __forceinline__ std::uint32_t host_row(std::uint32_t row) const {
    return fetch_.selection.host_row(fetch_.block_table, request(), row);
  }

  __device__ __forceinline__ void rank_slots() const {
    const std::uint32_t of_warp = shared_.warp_kinds[lane_id()];
    const std::uint32_t all = __reduce_add_sync(kAllLanes, of_warp);
    const std::uint32_t before =
        kinds_before_ + __reduce_add_sync(kAllLanes, lane_id() < warp_id() ? of_warp : 0);
    const std::uint32_t free = (all & 0xFFFFU) + (all >> 16U);
    if (threadIdx.x == 0) count(fetch_.counters->hits, fetch_.slots - free);
    std::uint32_t empty = before & 0xFFFFU;
    std::uint32_t cold = (all & 0xFFFFU) + (before >> 16U);
    std::uint32_t hit = free + 4 * Quads * threadIdx.x - empty - (before >> 16U);
    for_each_in_order([&](std::uint32_t slot, std::uint32_t number) {
      const std::uint32_t kind = kinds_[number];
      const std::uint32_t if_free = kind == kEmpty ? empty : cold;
      ranked()[kind == 0 ? hit : if_free] = static_cast<std::uint16_t>(slot);
      empty += kind & kEmpty;
      cold += kind / kCold;
      hit += kind == 0 ? 1 : 0;
    });
  }

  /// Gives each zone its part of the list of misses, and returns the length of the list.
  __device__ __forceinline__ std::uint32_t start_zones() {
    const std::uint32_t zone = lane_id();
    const std::uint32_t misses = shared_.zone_misses[zone];
    const std::uint32_t all = __reduce_add_sync(kAllLanes, misses);
    const auto first = static_cast<std::uint16_t>(all == 0 ? 0 : warp_scan(misses) - misses);
    shared_.zone_starts[warp_id()][zone] = first;
    __syncwarp();
    if (threadIdx.x == 0) count(fetch_.counters->misses, all);
    if (threadIdx.x < fetch_.zones) {
      fetch_.selection.miss_ranges[zone * fetch_.requests + request()] = {
          .first = first, .count = static_cast<std::uint16_t>(misses)};
    }
    return all;
  }

  __device__ __forceinline__ void write_other_results() const {
    std::uint32_t unresolved = 0;
    for_each_place([&](std::uint32_t place) {
      const std::uint32_t own = places_[place].state;
      if (outcome_of(own) == kHit) return;
      const std::uint32_t row = places_[place].row;
      const std::uint32_t state = outcome_of(own) == kRepeat ? places_[own - kRepeat].state : own;
      if (state == kUnresolved) {
        unresolved += row == kNone ? 0 : 1;
        result(place) = -1;
        return;
      }
      const std::uint32_t slot =
          outcome_of(state) == kHit ? state : slot_of_miss(row, state - kMiss, own == state);
      result(place) = static_cast<std::int32_t>(first_row_ + slot);
    });
    if (unresolved != 0 && !fetch_.is_padding(request()))
      count(fetch_.counters->out_of_range, unresolved);
  }

  /// Of the places that name the row, the one that `owns` it gives it the slot and lists the miss.
  [[nodiscard]] __device__ __forceinline__ std::uint32_t slot_of_miss(std::uint32_t row,
                                                                      std::uint32_t number_in_zone,
                                                                      bool owns) const {
    const std::uint32_t source = host_row(row);
    const std::uint32_t number =
        shared_.zone_starts[warp_id()][fetch_.zone_rows.quotient(source)] + number_in_zone;
    const std::uint32_t slot = ranked()[number];
    if (owns) {
      lists_.rows[slot] = row;
      fetch_.selection.misses[std::size_t{request()} * fetch_.wanted() + number] = {
          .host_row = source, .hot_row = first_row_ + slot};
    }
    return slot;
  }

  __device__ __forceinline__ void store_order(std::uint32_t misses) const {
    // Rotates the order by `misses`. The unsigned minimum computes (position + misses) % pitch.
    const auto slot = [&](std::uint32_t position) -> std::uint32_t {
      return ranked()[min(position + misses, position + misses - fetch_.pitch())];
    };
    for_each_quad([&](std::uint32_t, std::uint32_t first) {
      *reinterpret_cast<uint2*>(lists_.order + first) = make_uint2(
          slot(first) | slot(first + 1) << 16U, slot(first + 2) | slot(first + 3) << 16U);
    });
  }

  const FetchCall& fetch_;
  Shared& shared_;
  Place* places_;
  std::uint32_t* slot_rows_;  ///< A copy of the seat's rows.
  SeatLists lists_{};
  uint2 order_[Quads] = {};
  std::uint32_t first_row_ = 0;
  std::uint32_t kinds_[4 * Quads] = {};  ///< Of the slots in `order_`: kEmpty, kCold or 0.
  std::uint32_t kinds_before_ = 0;       ///< Empty and cold slots in the warp's earlier lanes.
  bool has_others_ = false;              ///< Whether any of this thread's places is not a hit.
};

// NOLINTEND(*-avoid-c-arrays)

using GeneralResolver = RequestResolver<kMaxSlots / (4 * kResolveThreads), false>;
/// For sizes that leave a GPU too little shared memory for the others. Its lists are longer.
using CompactResolver = RequestResolver<kMaxSlots / (4 * kResolveThreads), false, 10>;

/// Calls `visit` with the `std::type_identity` of the fastest resolver that can run a fetch.
template <typename Visit>
void with_resolver(std::uint32_t slots, bool dense, bool compact, const Visit& visit) {
  if (compact) {
    visit(std::type_identity<CompactResolver>());
  } else if (!dense) {
    visit(std::type_identity<GeneralResolver>());
  } else if (slots <= 4 * kResolveThreads) {
    visit(std::type_identity<RequestResolver<1, true>>());
  } else if (slots <= 8 * kResolveThreads) {
    visit(std::type_identity<RequestResolver<2, true>>());
  } else {
    visit(std::type_identity<RequestResolver<4, true>>());
  }
}

}  // namespace kvferry::detail::sparse
