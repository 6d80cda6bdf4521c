// Reads parts from one tier into the pool, on threads that a lookup need not wait for.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <limits>
#include <memory>
#include <vector>

#include "store/index/hit_search.hpp"
#include "store/schema/host_pool.hpp"
#include "store/tier/part_form.hpp"
#include "store/tier/tier.hpp"
#include "store/tier/tier_threads.hpp"

namespace kvferry::detail::store {

/// One part to read into a slot that has been allocated for it. Its page has I/O meanwhile.
struct PartLoad {
  Page* page = nullptr;
  Part* part = nullptr;
  std::uint32_t slot = 0;
  // Copies, for use without the lock.
  std::uint64_t record_id = 0;
  PartForm form;
};

/// What one lookup wants of one tier, in the order of pages. The store's lock guards it.
struct ReadQueue {
  explicit ReadQueue(Time lookup_deadline) : deadline(lookup_deadline) {}

  void add(const AbsentPart& absent, std::uint32_t slot);
  /// Gives up the loads that have not begun.
  void cancel(StateLock& lock);
  [[nodiscard]] bool has_ended() const { return waiting.empty() && threads == 0; }

  Time deadline;
  std::deque<PartLoad> waiting;
  std::size_t threads = 0;
  /// The first page with a part that is still in the index, though it could not be read just now.
  std::size_t first_unreadable_page = std::numeric_limits<std::size_t>::max();
};

class PartReader {
 public:
  /// The first three arguments must outlive the reader, whose destructor waits for its threads.
  PartReader(LockedState& state, const HostPool& pool, Tier& tier, Place place);

  /// Starts as many threads as the queue can use and the tier has left.
  void start_threads(const StateLock& lock, const std::shared_ptr<ReadQueue>& queue);
  /// Whether all threads hang, so that a lookup would only wait for one.
  [[nodiscard]] bool is_stuck(const StateLock& lock) const;

 private:
  struct Limits {
    std::size_t threads_for_a_lookup;
    std::size_t threads;
    std::uint64_t batch_bytes;
  };

  static Limits limits_for(Place place);
  void read_queue(StateLock& lock, ReadQueue& queue);
  /// Call without the store's lock.
  [[nodiscard]] std::vector<TierObject> read_batch(std::span<const PartLoad> loads,
                                                   std::int64_t page_tokens, Time deadline) const;
  void record_result(StateLock& lock, const PartLoad& load, TierStatus status,
                     ReadQueue& queue) const;

  const HostPool* pool_;
  Tier* tier_;
  Place place_;
  Limits limits_;
  Time progressed_at_{};
  TierThreads threads_;
};

}  // namespace kvferry::detail::store
