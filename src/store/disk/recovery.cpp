#include "store/disk/recovery.hpp"

#include <algorithm>
#include <functional>
#include <map>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "store/disk/record_label.hpp"

namespace kvferry::detail::store {
namespace {

/// Adds the records of a scan to the index, and notes in which order their pages were used.
class Recovery {
 public:
  Recovery(PageIndex& index, const LocalTier& tier) : index_(&index), tier_(&tier) {}

  void visit(const ScannedRecord& record) {
    TierStatus status = record.status;
    if (status == TierStatus::ok && !record.label.empty() && !add(record))
      status = TierStatus::damaged;
    if (status == TierStatus::damaged) index_->dropped_records.push_back(record.id);
    if (status != TierStatus::ok) count_disk_failure(index_->stats, status);
    const auto found = page_hashes_.find(record.id);
    if (found != page_hashes_.end()) last_use_[found->second] = ++uses_;
  }

  /// From least to most recently used. A page counts as used whenever a later page of its prefix
  /// was, so that prefixes lose their last pages first.
  std::vector<Page*> pages_by_last_use() {
    std::ranges::sort(pages_, std::greater{}, &Page::position);
    std::vector<std::pair<std::uint64_t, Page*>> used;
    for (Page* page : pages_) {
      const std::uint64_t use = used.emplace_back(last_use_[page->hash], page).first;
      std::uint64_t& parents = last_use_[page->parent_hash];
      parents = std::max(parents, use);
    }
    std::ranges::sort(
        used, {}, [](const auto& each) { return std::pair(each.first, ~each.second->position); });
    std::ranges::transform(used, pages_.begin(), [](const auto& each) { return each.second; });
    return pages_;
  }

 private:
  /// Returns false if the record's label is not valid.
  bool add(const ScannedRecord& record) {
    const std::optional<RecordLabel> label = parse_label(record.label);
    if (!label) return false;
    auto known = forms_.find(label->form);
    if (known == forms_.end())
      known = forms_.emplace(label->form, decode_form(index_->interner, label->form)).first;
    const std::optional<PartForm>& form = known->second;
    if (!form || form->shape->bytes != record.data_bytes) return false;
    const InternedModel* model = index_->interner.intern(std::string(label->model));
    Page& page = index_->pages.find_or_add(model, label->key, label->position);
    if (page.parts.empty()) pages_.push_back(&page);
    page.parent_hash = label->parent_hash;
    Part& part =
        page.parts.add({.shape = form->shape,
                        .record_id = record.id,
                        .record_bytes = tier_->footprint(record.label.size(), record.data_bytes),
                        .filled = form->rows,
                        .reserved = form->rows});
    index_->stats.disk_bytes_in_use += part.record_bytes;
    index_->refresh_part(page, part);
    page_hashes_[record.id] = page.hash;
    return true;
  }

  PageIndex* index_;
  const LocalTier* tier_;
  std::vector<Page*> pages_;
  std::map<std::string, std::optional<PartForm>, std::less<>> forms_;  ///< By their encoding.
  std::unordered_map<std::uint64_t, std::uint64_t> page_hashes_;       ///< By record.
  std::unordered_map<std::uint64_t, std::uint64_t> last_use_;          ///< By the page's hash.
  std::uint64_t uses_ = 0;
};

}  // namespace

void recover_index(StateLock& lock, DiskRecords& records) {
  Recovery recovery(lock.index(), records.tier());
  records.continue_after(
      lock, records.tier().scan([&](const ScannedRecord& record) { recovery.visit(record); }));
  for (Page* page : recovery.pages_by_last_use()) {
    std::uint64_t bytes = 0;
    for (const Part& part : page->parts.all()) bytes += part.record_bytes;
    require(bytes <= records.capacity(), "disk_bytes is ", records.capacity(),
            ", but one page in the folder takes ", bytes, " B");
    lock.index().disk_lru.add(*page);
  }
  DiskRecords::shrink_to(lock, records.capacity(), nullptr);
  records.apply_drops_and_uses(lock);
}

}  // namespace kvferry::detail::store
