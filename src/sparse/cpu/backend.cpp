#include "sparse/backend.hpp"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <span>
#include <unordered_set>
#include <vector>

#include "runtime/cpu/thread_pool.hpp"

namespace kvferry::detail::sparse {
namespace {

// Less work than this is done sooner than it can be handed to other threads.
constexpr std::uint64_t kTaskBytes = 512U << 10U;
constexpr std::uint32_t kTaskIndices = 16384;
constexpr std::size_t kRowsAhead = 4;

void add(Counters::Count& counter, std::uint64_t amount) { std::atomic_ref(counter) += amount; }

/// Each request's seat, or kNone if the request is padding or its seat is invalid or already taken.
std::vector<std::uint32_t> assign_seats(const DecodeStep& step) {
  std::vector<std::uint32_t> seats(step.requests, kNone);
  std::unordered_set<std::int64_t> taken;
  for (std::uint32_t request = 0; request < step.requests; ++request) {
    const std::int64_t seat = step.seat(request);
    if (step.exists(seat) && step.occupies(request, seat) && taken.insert(seat).second)
      seats[request] = static_cast<std::uint32_t>(seat);
  }
  return seats;
}

/// Calls `copy(offset, delta, bytes)` for each run of a row.
template <typename Copy>
void for_each_run(const Piece& piece, const Copy& copy) {
  const std::uint32_t bytes = piece.run_bytes();
  for (std::uint32_t offset = 0; offset < piece.row_bytes.value; offset += bytes)
    copy(offset, PlanView::within_row(piece, offset), bytes);
}

void* at(std::uint64_t address) { return reinterpret_cast<void*>(address); }

/// Maps the indices of requests to slots, one request at a time.
class CpuResolver {
 public:
  explicit CpuResolver(const FetchCall& fetch)
      : fetch_(&fetch),
        table_bits_(std::bit_width(4 * fetch.wanted() - 1)),
        entries_(fetch.wanted()) {}

  /// Writes the request's results, and returns its misses.
  std::span<const Miss> run(std::uint32_t request, std::uint32_t seat) {
    const FetchCall& fetch = *fetch_;
    list_wanted(request, seat != kNone);
    const std::span<const Miss> misses =
        seat == kNone ? std::span<const Miss>() : assign_slots(request, seat);
    std::uint64_t unresolved = 0;
    for (std::uint32_t place = 0; place < fetch.wanted(); ++place) {
      const std::uint32_t slot = entries_[place] == kNone ? kNone : table_[entries_[place]].slot;
      unresolved += slot == kNone && fetch.index(request, place) != -1 ? 1U : 0U;
      fetch.result(request, place) =
          slot == kNone ? -1 : static_cast<std::int32_t>(seat * fetch.slots + slot);
    }
    if (!fetch.is_padding(request)) add(fetch.counters->out_of_range, unresolved);
    return misses;
  }

 private:
  struct Entry {
    std::uint32_t row;
    std::uint32_t slot;
  };

  /// The hash-table entry that holds `row`, or else the free entry where `row` belongs.
  [[nodiscard]] std::uint32_t probe(std::uint32_t row) const {
    std::uint32_t entry = hash_of_row(row, table_bits_);
    while (table_[entry].row != row && table_[entry].row != kNone)
      entry = (entry + 1) & ((1U << table_bits_) - 1);
    return entry;
  }

  void list_wanted(std::uint32_t request, bool seated) {
    const FetchCall& fetch = *fetch_;
    const RowRange rows = fetch.selectable(seated ? element(fetch.lengths, request) : 0);
    table_.assign(std::size_t{1} << table_bits_, {.row = kNone, .slot = kNone});
    distinct_.clear();
    for (std::uint32_t place = 0; place < fetch.wanted(); ++place) {
      const auto index = static_cast<std::uint64_t>(fetch.index(request, place));
      entries_[place] = kNone;
      if (index > INT32_MAX || !rows.contains(static_cast<std::uint32_t>(index))) continue;
      const std::uint32_t entry = entries_[place] = probe(static_cast<std::uint32_t>(index));
      if (table_[entry].row == kNone) distinct_.push_back(entry);
      table_[entry].row = static_cast<std::uint32_t>(index);
    }
  }

  std::span<const Miss> assign_slots(std::uint32_t request, std::uint32_t seat) {
    const FetchCall& fetch = *fetch_;
    const SeatLists lists = fetch.lists(fetch.selection, seat);
    const std::span order(lists.order, fetch.pitch());
    free_.clear();
    cold_.clear();
    used_.clear();
    for (const std::uint16_t slot : order) {
      const std::uint32_t row = lists.rows[slot];
      if (row == kNone) {
        (slot < fetch.slots ? free_ : used_).push_back(slot);
      } else if (Entry& wanted = table_[probe(row)]; wanted.row == kNone) {
        cold_.push_back(slot);
      } else {
        wanted.slot = used_.emplace_back(slot);
      }
    }
    free_.insert(free_.end(), cold_.begin(), cold_.end());
    add(fetch.counters->hits, fetch.slots - free_.size());

    Miss* misses = fetch.selection.misses + std::size_t{request} * fetch.wanted();
    std::size_t count = 0;
    for (const std::uint32_t entry : distinct_) {
      Entry& wanted = table_[entry];
      if (wanted.slot != kNone) continue;
      const std::uint32_t host_row =
          fetch.selection.host_row(fetch.block_table, request, wanted.row);
      if (host_row == kNone) continue;
      wanted.slot = used_.emplace_back(free_[count]);
      lists.rows[wanted.slot] = wanted.row;
      misses[count++] = {.host_row = host_row, .hot_row = seat * fetch.slots + wanted.slot};
    }
    add(fetch.counters->misses, count);
    std::ranges::copy(used_, std::ranges::copy(std::span(free_).subspan(count), order.begin()).out);
    return {misses, count};
  }

  const FetchCall* fetch_;
  std::uint32_t table_bits_;
  std::vector<Entry> table_;            ///< With linear probing, and at most a quarter full.
  std::vector<std::uint32_t> entries_;  ///< The table entry of each of the request's indices.
  std::vector<std::uint32_t> distinct_;
  std::vector<std::uint16_t> free_;  ///< The empty slots, followed by the cold ones.
  std::vector<std::uint16_t> cold_;
  std::vector<std::uint16_t> used_;
};

void gather(const CopyTarget& target, std::span<const Miss> misses) {
  for (std::size_t i = 0; i < misses.size(); ++i) {
    if (i + kRowsAhead < misses.size())
      __builtin_prefetch(at(target.locate(misses[i + kRowsAhead]).source));
    const AddressPair row = target.locate(misses[i]);
    for_each_run(target.piece, [&](std::uint32_t, AddressPair delta, std::uint32_t bytes) {
      std::memcpy(at(row.destination + delta.destination), at(row.source + delta.source), bytes);
    });
  }
}

void fetch_on_cpu(const FetchCall& fetch, Device /*device*/, Stream /*stream*/) {
  const std::vector<std::uint32_t> seats = assign_seats(fetch);
  std::vector<std::span<const Miss>> found(fetch.requests);
  const std::uint32_t requests_per_task =
      std::max(1U, kTaskIndices / (fetch.wanted() + fetch.slots));
  for_each_task((fetch.requests + requests_per_task - 1) / requests_per_task,
                [&](std::size_t task) {
                  CpuResolver resolver(fetch);
                  const auto first = static_cast<std::uint32_t>(task) * requests_per_task;
                  for (std::uint32_t request = first;
                       request < std::min(fetch.requests, first + requests_per_task); ++request)
                    found[request] = resolver.run(request, seats[request]);
                });

  std::vector<Miss> misses;
  for (const std::span<const Miss> request_misses : found)
    misses.insert(misses.end(), request_misses.begin(), request_misses.end());
  const std::span targets(fetch.selection.targets, fetch.selection.target_count);
  std::uint64_t row_bytes = 0;
  for (const CopyTarget& target : targets) row_bytes += target.piece.row_bytes.value;
  const std::size_t rows = 1 + kTaskBytes / std::max<std::uint64_t>(1, row_bytes);
  for_each_task((misses.size() + rows - 1) / rows, [&](std::size_t task) {
    const std::span<const Miss> rest = std::span(misses).subspan(task * rows);
    for (const CopyTarget& target : targets)
      gather(target, rest.first(std::min(rows, rest.size())));
  });
}

/// Writes one new row to the host cache, and to the hot cache unless `rows.hot_row` is kNone.
void write_row(const WriteCall& write, std::uint32_t new_row, Miss rows) {
  for (const NewRows& plane : std::span(write.planes).first(write.plane_count)) {
    const AddressPair row = plane.target->locate(rows);
    const std::byte* from = plane.data + new_row * plane.stride;
    for_each_run(plane.target->piece,
                 [&](std::uint32_t offset, AddressPair delta, std::uint32_t bytes) {
                   std::memmove(at(row.source + delta.source), from + offset, bytes);
                   if (rows.hot_row != kNone)
                     std::memmove(at(row.destination + delta.destination), from + offset, bytes);
                 });
  }
}

void write_on_cpu(const WriteCall& write, Device /*device*/, Stream /*stream*/) {
  const std::vector<std::uint32_t> seats = assign_seats(write);
  for (std::uint32_t new_row = 0; new_row < write.requests * write.next_n.value; ++new_row) {
    std::uint32_t token = new_row;
    const std::uint32_t request = write.next_n.split(token);
    const std::uint32_t row = write.row(request, token);
    if (row == kNone || write.seat(request) == -1) continue;
    const std::uint32_t host_row = write.selection.host_row(write.block_table, request, row);
    const std::uint32_t seat = seats[request];
    if (host_row == kNone || seat == kNone) add(write.counters->out_of_range, 1);
    if (seat == kNone) continue;
    const std::span rows(write.lists(write.selection, seat).rows, write.slots);
    const auto slot = static_cast<std::uint32_t>(std::ranges::find(rows, row) - rows.begin());
    if (host_row == kNone) {
      // Empty the slot; otherwise it would keep the stale token that this write replaces.
      if (slot < write.slots) rows[slot] = kNone;
      continue;
    }
    write_row(
        write, new_row,
        {.host_row = host_row, .hot_row = slot == write.slots ? kNone : seat * write.slots + slot});
  }
}

void invalidate_on_cpu(const InvalidateCall& call, Device /*device*/, Stream /*stream*/) {
  for (std::uint32_t request = 0; request < call.requests; ++request) {
    const std::int64_t seat = call.seat(request);
    if (!call.exists(seat)) {
      add(call.counters->out_of_range, seat == -1 ? 0 : 1);
      continue;
    }
    for (const SelectionState& selection : std::span(call.selections, call.selection_count)) {
      const std::uint32_t kept = call.rows_kept(selection, request);
      const SeatLists lists = call.lists(selection, seat);
      for (std::uint32_t i = 0; i < call.pitch(); ++i) InvalidateCall::apply(lists, i, kept);
    }
  }
}

}  // namespace

Backend cpu_backend() {
  return {.fetch = fetch_on_cpu, .write = write_on_cpu, .invalidate = invalidate_on_cpu};
}

}  // namespace kvferry::detail::sparse
