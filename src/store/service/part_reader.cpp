#include "store/service/part_reader.hpp"

#include <algorithm>
#include <utility>

#include "copy/cpu/pack_tile.hpp"
#include "store/cluster/object_names.hpp"
#include "store/disk/disk_records.hpp"
#include "store/disk/record_label.hpp"

namespace kvferry::detail::store {
namespace {

void end_load(PageIndex& index, const PartLoad& load, bool succeeded) {
  Part& part = *load.part;
  part.loading = false;
  if (!succeeded) {
    index.deallocate(*part.shape, load.slot);
  } else {
    part.slot = load.slot;
    part.reserved = part.filled;
    part.overdue = false;
  }
  const bool came_from_cluster = succeeded && std::exchange(part.only_in_cluster, false);
  if (came_from_cluster) part.shared_at = load.page->offered_at = Clock::now();
  index.refresh_part(*load.page, part);
  if (came_from_cluster) index.queue_for_disk(*load.page);
  index.end_io(*load.page);
}

}  // namespace

void ReadQueue::add(const AbsentPart& absent, std::uint32_t slot) {
  absent.part->loading = true;
  PageIndex::begin_io(*absent.page);
  waiting.push_back({.page = absent.page,
                     .part = absent.part,
                     .slot = slot,
                     .record_id = absent.part->record_id,
                     .form = PartForm::of(*absent.part)});
}

void ReadQueue::cancel(StateLock& lock) {
  if (waiting.empty()) return;
  for (const PartLoad& load : std::exchange(waiting, {})) end_load(lock.index(), load, false);
  lock.notify(Signal::io_ended);
}

PartReader::Limits PartReader::limits_for(Place place) {
  // A disk needs several requests in flight. The cluster runs a batch's objects at once by itself,
  // and a second thread checks one batch while the next arrives. Each of them spins meanwhile.
  if (place == Place::disk)
    return {.threads_for_a_lookup = 8, .threads = 256, .batch_bytes = 256U << 10U};
  return {.threads_for_a_lookup = 2, .threads = 12, .batch_bytes = 32U << 20U};
}

PartReader::PartReader(LockedState& state, const HostPool& pool, Tier& tier, Place place)
    : pool_(&pool),
      tier_(&tier),
      place_(place),
      limits_(limits_for(place)),
      threads_(state, "kvferry-read", limits_.threads) {}

void PartReader::start_threads(const StateLock& lock, const std::shared_ptr<ReadQueue>& queue) {
  std::size_t wanted = 0;
  std::uint64_t bytes = 0;
  for (const PartLoad& load : queue->waiting) {
    if (bytes == 0 && ++wanted == limits_.threads_for_a_lookup) break;
    bytes += load.form.shape->bytes;
    if (bytes >= limits_.batch_bytes) bytes = 0;
  }
  const auto task = [this, queue](StateLock& its_lock) { read_queue(its_lock, *queue); };
  while (queue->threads < wanted && threads_.try_start(lock, task)) {
    ++queue->threads;
    progressed_at_ = Clock::now();
  }
}

bool PartReader::is_stuck(const StateLock& lock) const {
  return threads_.are_all_busy(lock) && Clock::now() - progressed_at_ > std::chrono::seconds(1);
}

void PartReader::read_queue(StateLock& lock, ReadQueue& queue) {
  const std::int64_t page_tokens = lock.index().interner.page_tokens();
  while (!queue.waiting.empty()) {
    std::vector<PartLoad> loads;
    for (std::uint64_t bytes = 0; bytes < limits_.batch_bytes && !queue.waiting.empty();) {
      bytes += loads.emplace_back(std::move(queue.waiting.front())).form.shape->bytes;
      queue.waiting.pop_front();
    }
    std::vector<TierObject> objects;
    {
      const UnlockScope unlocked(lock);
      objects = read_batch(loads, page_tokens, queue.deadline);
    }
    for (std::size_t i = 0; i < loads.size(); ++i) {
      record_result(lock, loads[i], objects[i].status, queue);
      end_load(lock.index(), loads[i], objects[i].status == TierStatus::ok);
      // The hit may end here, so let the lookup search again before it reads on.
      if (objects[i].status != TierStatus::ok) queue.cancel(lock);
    }
    progressed_at_ = Clock::now();
    lock.notify(Signal::io_ended);
  }
  --queue.threads;
}

std::vector<TierObject> PartReader::read_batch(std::span<const PartLoad> loads,
                                               std::int64_t page_tokens, Time deadline) const {
  std::vector<TierObject> objects;
  const std::string prefix =
      place_ == Place::cluster ? model_prefix(loads[0].page->model->name, page_tokens) : "";
  for (const PartLoad& load : loads) {
    TierObject& object = objects.emplace_back();
    object.data = {pool_->at(load.slot), load.form.shape->bytes};
    if (place_ == Place::cluster) {
      object.name =
          page_prefix(prefix, load.page->position, load.page->key) + form_digest(load.form);
    } else {
      object.name = record_name(load.record_id);
      object.label = label_of(*load.page, load.form);
    }
  }
  tier_->read(objects, deadline);
  for (std::size_t i = 0; i < loads.size(); ++i) {
    const std::optional<packing::Layout>& packed = loads[i].form.shape->packed;
    if (objects[i].status == TierStatus::ok && packed &&
        !cpu::has_valid_headers(objects[i].data.data(), *packed))
      objects[i].status = TierStatus::damaged;
  }
  return objects;
}

/// Counts the read, and takes a part that has failed out of the index, unless that would lose it.
void PartReader::record_result(StateLock& lock, const PartLoad& load, TierStatus status,
                               ReadQueue& queue) const {
  StoreStats& stats = lock.stats();
  if (status == TierStatus::not_tried) return;
  if (status == TierStatus::ok) {
    (place_ == Place::disk ? stats.promoted_bytes : stats.cluster_received_bytes) +=
        load.form.shape->bytes;
  } else if (place_ == Place::cluster) {
    if (status == TierStatus::damaged) ++stats.corrupt_parts;
    if (status == TierStatus::unreachable) ++stats.cluster_errors;
    load.part->only_in_cluster = false;
  } else {
    count_disk_failure(stats, status);
    if (status != TierStatus::unreachable) {
      lock.index().drop_record(*load.part);
      return;
    }
    queue.first_unreadable_page =
        std::min<std::size_t>(queue.first_unreadable_page, load.page->position);
  }
}

}  // namespace kvferry::detail::store
