#include "store/disk/disk_tier.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <cstdio>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "store/disk/disk_folder.hpp"
#include "store/disk/journal.hpp"
#include "store/disk/record_file.hpp"

namespace kvferry::detail::store {
namespace {

constexpr std::uint64_t kFileBlockBytes = 4096;
constexpr std::size_t kMaxWriterThreads = 4;
constexpr std::size_t kBytesForAWriter = 2U << 20U;

bool is_hex(std::string_view text) {
  return text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

/// The id in a record's name with this suffix, or 0 for any other name.
std::uint64_t parse_id(std::string_view name, std::string_view suffix = {}) {
  constexpr std::size_t kDigits = 16;
  if (name.size() < kDigits || name.substr(kDigits) != suffix || !is_hex(name.substr(0, kDigits)))
    return 0;
  std::uint64_t id = 0;
  std::from_chars(&name.front(), &name.front() + kDigits, id, 16);
  return id >> 63U == 0 ? id : 0;
}

std::vector<std::string> list_folder(int parent, const std::string& name) {
  const int folder = openat(parent, name.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (folder < 0 && errno == ENOTDIR) return {};
  const std::unique_ptr<DIR, int (*)(DIR*)> listing(fdopendir(folder), closedir);
  require_system(listing != nullptr, "list the disk tier's folder");
  std::vector<std::string> found;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread has this listing.
  while (const dirent* entry = readdir(listing.get())) found.emplace_back(entry->d_name);
  return found;
}

/// Up to version 2, all records were in the folder itself. A crash may leave some of them there.
void move_records_to_subfolders(int folder) {
  for (const std::string& name : list_folder(folder, ".")) {
    if (parse_id(name, kTemporarySuffix) != 0) unlinkat(folder, name.c_str(), 0);
    if (parse_id(name, kRecordSuffix) == 0) continue;
    mkdirat(folder, subfolder_of(name).c_str(), 0700);
    require_system(renameat(folder, name.c_str(), folder, record_path(name, {}).c_str()) == 0,
                   "move ", name, " to a subfolder of the disk tier");
  }
}

/// The ids of all records, ascending. Also removes temporary files, so no write may be running.
std::vector<std::uint64_t> list_records(int folder) {
  std::vector<std::uint64_t> ids;
  for (const std::string& subfolder : list_folder(folder, ".")) {
    if (subfolder.size() != 3 || !is_hex(subfolder)) continue;
    for (const std::string& name : list_folder(folder, subfolder)) {
      if (parse_id(name, kTemporarySuffix) != 0) unlinkat(folder, record_path(name, {}).c_str(), 0);
      const std::uint64_t id = parse_id(name, kRecordSuffix);
      if (id != 0 && subfolder_of(name) == subfolder) ids.push_back(id);
    }
  }
  std::ranges::sort(ids);
  return ids;
}

class DiskTier final : public LocalTier {
 public:
  DiskTier(const std::string& path, std::int64_t page_tokens)
      : folder_(path, page_tokens), journal_(folder_.get()) {}

  [[nodiscard]] std::uint64_t footprint(std::uint64_t label_bytes,
                                        std::uint64_t data_bytes) const override {
    const std::uint64_t bytes = kRecordHeaderBytes + label_bytes + data_bytes;
    return (bytes + kFileBlockBytes - 1) / kFileBlockBytes * kFileBlockBytes;
  }

  std::uint64_t scan(const std::function<void(const ScannedRecord&)>& visit) override {
    move_records_to_subfolders(folder_.get());
    const std::vector<std::uint64_t> ids = list_records(folder_.get());
    records_ = ids.size();
    std::uint64_t highest = ids.empty() ? 0 : ids.back();
    std::vector<bool> seen(ids.size());
    journal_.replay([&](const ScannedRecord& entry) {
      highest = std::max(highest, entry.id);
      const auto at =
          static_cast<std::size_t>(std::ranges::lower_bound(ids, entry.id) - ids.begin());
      if (at == ids.size() || ids[at] != entry.id || seen[at] != entry.label.empty()) return;
      seen[at] = true;
      visit(entry);
    });
    for (std::size_t at = 0; at < ids.size(); ++at) {
      if (seen[at]) continue;
      const RecordSummary found = summarize_record(folder_.get(), record_name(ids[at]));
      const bool unlabelled = found.status == TierStatus::ok && found.label.empty();
      const ScannedRecord record{.status = unlabelled ? TierStatus::damaged : found.status,
                                 .id = ids[at],
                                 .label = found.label,
                                 .data_bytes = found.data_bytes};
      visit(record);
      if (record.status == TierStatus::ok) journal_.append({&record, 1});
    }
    return highest;
  }

  void read(std::span<TierObject> objects, Time deadline) override {
    for (TierObject& object : objects)
      object.status =
          Clock::now() < deadline ? read_record(folder_.get(), object) : TierStatus::not_tried;
  }

  void write(std::span<TierObject> objects, Time deadline) override {
    const std::scoped_lock lock(write_mutex_);
    write_in_parallel(objects, deadline);
    std::vector<ScannedRecord> entries;
    for (const TierObject& object : objects) {
      if (object.status != TierStatus::ok) continue;
      entries.push_back(
          {.id = parse_id(object.name), .label = object.label, .data_bytes = object.data.size()});
    }
    records_ += entries.size();
    append_to_journal(entries);
  }

  void note_use(std::span<const std::uint64_t> ids) override {
    std::vector<ScannedRecord> entries;
    for (const std::uint64_t id : ids) entries.push_back({.id = id});
    const std::scoped_lock lock(write_mutex_);
    append_to_journal(entries);
  }

  std::uint64_t erase(std::span<const std::uint64_t> ids) override {
    std::uint64_t failures = 0;
    for (const std::uint64_t id : ids) {
      const std::string path = record_path(record_name(id));
      if (unlinkat(folder_.get(), path.c_str(), 0) != 0 && errno != ENOENT) ++failures;
    }
    records_ -= ids.size();
    return failures;
  }

 private:
  // One thread cannot checksum and write as fast as a good disk takes it.
  void write_in_parallel(std::span<TierObject> objects, Time deadline) const {
    std::atomic<std::size_t> next{0};
    const auto write_rest = [&] {
      for (std::size_t i = next++; i < objects.size(); i = next++) {
        const bool in_time = Clock::now() < deadline;
        objects[i].status =
            in_time ? write_record(folder_.get(), objects[i]) : TierStatus::not_tried;
      }
    };
    std::size_t bytes = 0;
    for (const TierObject& object : objects) bytes += object.data.size();
    const std::size_t wanted =
        std::min({kMaxWriterThreads, objects.size(), bytes / kBytesForAWriter});
    std::vector<std::jthread> writers;
    try {
      while (writers.size() + 1 < wanted) writers.emplace_back(write_rest);
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): fewer threads will do.
    }
    write_rest();
  }

  void append_to_journal(std::span<const ScannedRecord> entries) {
    constexpr std::uint64_t kSpareEntries = 1024;
    journal_.append(entries);
    if (journal_.entries() <= 2 * records_ + kSpareEntries) return;
    try {
      journal_.compact(list_records(folder_.get()));
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the next write tries again.
    }
  }

  DiskFolder folder_;
  std::mutex write_mutex_;  ///< Guards the journal, and keeps writes away from `list_records`.
  Journal journal_;
  std::atomic<std::uint64_t> records_{0};
};

}  // namespace

std::unique_ptr<LocalTier> open_disk_tier(const std::string& path, std::int64_t page_tokens) {
  return std::make_unique<DiskTier>(path, page_tokens);
}

}  // namespace kvferry::detail::store
