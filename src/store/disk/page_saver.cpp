#include "store/disk/page_saver.hpp"

#include <algorithm>
#include <chrono>

#include "runtime/os/thread.hpp"

namespace kvferry::detail::store {
namespace {

/// On a slow disk a batch ends after this long, which frees its other pages for eviction. An idle
/// saver notes uses this often, so that a lookup need not wake it.
constexpr auto kSaverTurn = std::chrono::seconds(1);

}  // namespace

PageSaver::PageSaver(LockedState& state, const HostPool& pool, DiskRecords& records)
    : state_(&state),
      pool_(&pool),
      records_(&records),
      thread_(start_thread("kvferry-disk", [this] { run(); })) {}

PageSaver::~PageSaver() {
  StateLock lock(*state_);
  stopping_ = true;
  lock.notify(Signal::work_for_disk);
}

void PageSaver::run() {
  StateLock lock(*state_);
  const auto has_pages = [&] { return lock.index().save_queue.oldest() != nullptr; };
  for (bool is_last_turn = false; !is_last_turn;) {
    lock.wait(Signal::work_for_disk, Clock::now() + kSaverTurn,
              [&] { return stopping_ || has_pages() || erasures_done_ < erasures_asked_; });
    is_last_turn = stopping_ && !has_pages();
    if (has_pages()) save_batch(lock);
    const std::uint64_t asked = erasures_asked_;
    records_->apply_drops_and_uses(lock);
    erasures_done_ = asked;
    saving_since_ = kNever;
    lock.notify(Signal::io_ended);
  }
}

void PageSaver::save_batch(StateLock& lock) {
  PageIndex& index = lock.index();
  PageBatch batch(index.save_queue, pool_->bytes(),
                  [](const Part& part) { return part.record_id == 0; });
  saving_since_ = batch.queued_at();
  records_->write(lock, *pool_, batch.parts, kSaverTurn);
  batch.end(index, index.save_queue);
}

bool PageSaver::has_saved(StateLock& lock, Time mark) const {
  return std::min(saving_since_, lock.index().save_queue.waiting_since()) > mark;
}

void PageSaver::ask_for_erasures(StateLock& lock) {
  ++erasures_asked_;
  lock.notify(Signal::work_for_disk);
}

}  // namespace kvferry::detail::store
