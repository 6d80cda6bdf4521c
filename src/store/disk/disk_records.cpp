#include "store/disk/disk_records.hpp"

#include <algorithm>
#include <list>
#include <vector>

#include "store/disk/record_label.hpp"

namespace kvferry::detail::store {
namespace {

struct RecordWrite {
  OutgoingPart* part = nullptr;
  std::uint64_t id = 0;
  std::uint64_t footprint = 0;
};

void finish_write(PageIndex& index, const RecordWrite& write, TierStatus status) {
  Page& page = *write.part->page;
  Part& part = *write.part->part;
  write.part->status = status;
  if (status != TierStatus::ok) {
    index.stats.disk_bytes_in_use -= write.footprint;
    count_disk_failure(index.stats, status);
    return;
  }
  part.record_id = write.id;
  part.record_bytes = write.footprint;
  index.stats.demoted_bytes += part.shape->bytes;
  // A put that has added rows meanwhile queues the page again.
  if (page.purged || part.reserved.count() != write.part->form.rows.count())
    index.drop_record(part);
  index.refresh_part(page, part);
}

}  // namespace

void count_disk_failure(StoreStats& stats, TierStatus status) {
  if (status == TierStatus::not_tried) return;
  ++(status == TierStatus::damaged ? stats.corrupt_parts : stats.disk_errors);
}

void DiskRecords::write(StateLock& lock, const HostPool& pool, std::span<OutgoingPart> parts,
                        Duration turn) {
  write_within(lock, pool, parts, TierStatus::not_tried, capacity_, turn);
  // The disk may fill up before the capacity is reached. New pages must still displace old ones.
  if (std::ranges::count(parts, TierStatus::full, &OutgoingPart::status) > 0)
    write_within(lock, pool, parts, TierStatus::full, lock.stats().disk_bytes_in_use, turn);
}

void DiskRecords::write_within(StateLock& lock, const HostPool& pool, std::span<OutgoingPart> parts,
                               TierStatus retried, std::uint64_t limit, Duration turn) {
  std::vector<RecordWrite> writes;
  std::vector<TierObject> objects;
  for (OutgoingPart& part : parts) {
    if (part.status != retried) continue;
    std::string label = label_of(*part.page, part.form);
    const std::uint64_t bytes = tier_->footprint(label.size(), part.form.shape->bytes);
    if (bytes > limit || !shrink_to(lock, limit - bytes, part.page)) {
      part.status = TierStatus::not_wanted;
      continue;
    }
    lock.stats().disk_bytes_in_use += bytes;
    writes.push_back({.part = &part, .id = ++last_id_, .footprint = bytes});
    objects.push_back({.name = record_name(last_id_), .label = std::move(label)});
  }
  apply_drops_and_uses(lock);
  {
    const UnlockScope unlocked(lock);
    std::list<PartBytes> sources;
    for (std::size_t i = 0; i < writes.size(); ++i)
      objects[i].data =
          sources.emplace_back(pool, writes[i].part->slot, writes[i].part->form).data();
    tier_->write(objects, Clock::now() + turn);
  }
  for (std::size_t i = 0; i < writes.size(); ++i)
    finish_write(lock.index(), writes[i], objects[i].status);
}

bool DiskRecords::shrink_to(StateLock& lock, std::uint64_t bytes, const Page* newest) {
  PageIndex& index = lock.index();
  Page* next = index.disk_lru.oldest();
  while (lock.stats().disk_bytes_in_use > bytes) {
    if (next == nullptr || next == newest) return false;
    Page& page = *std::exchange(next, next->disk_lru_hook.newer);
    if (page.io_count > 0) continue;
    for (Part& part : page.parts.all()) index.drop_record(part);
    index.disk_lru.remove(page);
    index.save_queue.remove(page);
    index.refresh_page(page);
  }
  return true;
}

void DiskRecords::apply_drops_and_uses(StateLock& lock) {
  const std::vector<std::uint64_t> dropped = std::exchange(lock.index().dropped_records, {});
  const std::vector<std::uint64_t> used = std::exchange(lock.index().used_records, {});
  if (dropped.empty() && used.empty()) return;
  std::uint64_t failures = 0;
  {
    const UnlockScope unlocked(lock);
    failures = tier_->erase(dropped);
    tier_->note_use(used);
  }
  lock.stats().disk_errors += failures;
}

}  // namespace kvferry::detail::store
