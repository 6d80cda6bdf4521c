#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <span>
#include <string_view>
#include <thread>
#include <vector>

#include "store/index/locked_state.hpp"
#include "store/index/plane_demand.hpp"
#include "store/tier/tier.hpp"

namespace kvferry::detail::store {

/// Moves parts between the pool and a tier, if there is one. A thread saves parts as soon as they
/// are put, so that eviction seldom waits and a crash loses little.
///
/// A call that takes the ledger's lock may release it meanwhile.
class Tiering {
 public:
  Tiering(LockedState& locked_state, std::unique_ptr<Tier> tier, std::uint64_t capacity);
  /// Saves what is left.
  ~Tiering();
  Tiering(const Tiering&) = delete;
  Tiering& operator=(const Tiering&) = delete;
  Tiering(Tiering&&) = delete;
  Tiering& operator=(Tiering&&) = delete;

  /// One step toward more room in the pool. False if all that is left is held.
  bool make_room(Lock& lock);
  /// Brings the longest hit among held pages into the pool, and lets go of the rest.
  void promote(Lock& lock, PageChain& chain, std::span<const PlaneDemand> demands);
  /// Drops a part's record, if it has one. Its page must be settled afterwards.
  void forget(Part& part);
  /// Removes all records of pages that are purged and held.
  void erase(Lock& lock, std::span<Page* const> pages);
  /// As `Directory::flush`.
  std::uint64_t flush(Lock& lock, std::uint64_t pages);

 private:
  struct Load;

  void recover();
  void save_in_background();
  void save(Lock& lock, Page& page);
  bool save(Lock& lock, Page& page, Part& part);
  bool shrink_to(std::uint64_t bytes, const Page* newest);
  void erase_forgotten(Lock& lock);
  Tier::Record erase_and_write(Lock& lock, std::string_view label, std::span<const std::byte> data,
                               bool alone);
  std::size_t load(Lock& lock, std::span<Page* const> prefix, std::span<const PlaneDemand> demands);
  void read(std::vector<Load>& loads);
  void count_failure(Tier::Status status);

  LockedState* locked_state_;
  std::unique_ptr<Tier> tier_;
  std::uint64_t capacity_;
  std::vector<std::uint64_t> forgotten_;
  std::vector<const Page*> saving_;
  std::shared_mutex writing_;  ///< Never held together with the ledger's lock.
  bool promoting_ = false;
  bool stopping_ = false;
  std::thread saver_;
};

}  // namespace kvferry::detail::store
