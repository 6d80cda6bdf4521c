#include "store/cluster/form_catalog.hpp"

#include <algorithm>
#include <chrono>
#include <utility>
#include <vector>

#include "runtime/serialize.hpp"
#include "store/cluster/object_names.hpp"

namespace kvferry::detail::store {
namespace {

/// An entry is a list of forms, padded with zeros to this size.
constexpr std::size_t kEntryBytes = 16384;
constexpr std::size_t kMaxEntries = 1024;
constexpr auto kStaleAfter = std::chrono::seconds(5);
constexpr auto kHangsAfter = std::chrono::milliseconds(500);
constexpr auto kPauseAfterFailure = std::chrono::seconds(2);

/// Objects for the entries from `first` on, with memory of their own.
struct EntryBuffers {
  EntryBuffers(const std::string& prefix, std::size_t first, std::size_t count)
      : memory(count * (kEntryBytes + kTrailerBytes)) {
    for (std::size_t i = 0; i < count; ++i) {
      objects.push_back({.name = catalog_entry_name(prefix, first + i),
                         .data = {&memory[i * (kEntryBytes + kTrailerBytes)], kEntryBytes}});
    }
  }

  std::vector<std::byte> memory;
  std::vector<TierObject> objects;
};

}  // namespace

FormCatalog::FormCatalog(ClusterTier& tier, const std::string& model, std::int64_t page_tokens)
    : tier_(&tier), prefix_(model_prefix(model, page_tokens)) {}

std::string FormCatalog::next_entry(const StateLock&) const {
  return catalog_entry_name(prefix_, entries_);
}

bool FormCatalog::is_stale(const StateLock&) const {
  return read_at_ <= std::max(Clock::now() - kStaleAfter, tier_->health().failed_at());
}

std::string FormCatalog::add(const StateLock&, const PartForm& form) {
  return forms_.try_emplace(form_digest(form), form).first->first;
}

bool FormCatalog::add_entry(StateLock& lock, std::span<const std::byte> data) {
  std::vector<std::string> encoded;
  try {
    Reader({reinterpret_cast<const char*>(data.data()), data.size()}).get(encoded);
  } catch (const Error&) {
    return false;
  }
  // A form that does not decode may be a later release's.
  for (const std::string& bytes : encoded) {
    if (const auto form = decode_form(lock.index().interner, bytes))
      listed_.insert(add(lock, *form));
  }
  return true;
}

bool FormCatalog::is_unreadable(const StateLock&) const {
  const Time now = Clock::now();
  return (!open_reads_.empty() && now - *open_reads_.begin() > kHangsAfter) ||
         (failed_at_ > read_at_ && failed_at_ > tier_->health().failed_at() &&
          now - failed_at_ < kPauseAfterFailure);
}

bool FormCatalog::read(StateLock& lock) {
  if (is_unreadable(lock)) return false;
  const auto started = open_reads_.insert(Clock::now());
  const bool succeeded = read_entries(lock);
  if (succeeded) read_at_ = *started;
  if (!succeeded) failed_at_ = Clock::now();
  open_reads_.erase(started);
  return succeeded;
}

bool FormCatalog::read_entries(StateLock& lock) {
  for (std::size_t count = entries_ + 4;; count *= 4) {
    EntryBuffers entries(prefix_, 0, std::min(count, kMaxEntries));
    {
      const UnlockScope unlocked(lock);
      tier_->read(entries.objects, kNever);
    }
    const auto first = entries.objects.begin();
    const auto end = std::ranges::find(entries.objects, TierStatus::missing, &TierObject::status);
    if (std::ranges::count(first, end, TierStatus::unreachable, &TierObject::status) > 0) {
      ++lock.stats().cluster_errors;
      return false;
    }
    if (end == entries.objects.end() && count < kMaxEntries) continue;
    listed_.clear();
    entries_ = static_cast<std::size_t>(end - first);
    const std::set<std::size_t> counted = std::exchange(damaged_entries_, {});
    for (std::size_t number = 0; number < entries_; ++number) {
      const TierObject& entry = entries.objects[number];
      if (entry.status == TierStatus::ok && add_entry(lock, entry.data)) continue;
      damaged_entries_.insert(number);
      if (!counted.contains(number)) ++lock.stats().corrupt_parts;
    }
    return true;
  }
}

std::vector<std::string> FormCatalog::unlisted_forms() const {
  std::vector<std::string> unlisted;
  std::size_t bytes = sizeof(std::uint32_t);
  for (const auto& [digest, form] : forms_) {
    if (listed_.contains(digest)) continue;
    std::string encoded = encode_form(form);
    if (bytes + sizeof(std::uint32_t) + encoded.size() > kEntryBytes) continue;
    bytes += sizeof(std::uint32_t) + encoded.size();
    unlisted.push_back(std::move(encoded));
  }
  return unlisted;
}

bool FormCatalog::publish(StateLock& lock) {
  if (is_stale(lock) && !read(lock)) return false;
  while (true) {
    const std::vector<std::string> unlisted = unlisted_forms();
    const auto replaceable = std::ranges::find_if(damaged_entries_, [&](std::size_t number) {
      return tier_->is_known_damaged(catalog_entry_name(prefix_, number));
    });
    const bool replaces = replaceable != damaged_entries_.end();
    if (unlisted.empty() && !replaces) return true;
    const std::size_t number = replaces ? *replaceable : entries_;
    if (number == kMaxEntries) return false;
    EntryBuffers entry(prefix_, number, 1);
    to_bytes(unlisted).copy(reinterpret_cast<char*>(entry.memory.data()), kEntryBytes);
    {
      const UnlockScope unlocked(lock);
      tier_->write(entry.objects, kNever);
    }
    // Another host may have been first, and may still be writing.
    const bool is_there =
        entry.objects[0].status == TierStatus::ok && read(lock) && entries_ > number;
    if (!is_there || damaged_entries_.contains(number)) return false;
  }
}

}  // namespace kvferry::detail::store
