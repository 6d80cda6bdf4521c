#include "store/disk/journal.hpp"

#include <fcntl.h>

#include <algorithm>
#include <cstdio>
#include <string>
#include <vector>

#include "runtime/serialize.hpp"
#include "store/disk/record_file.hpp"
#include "store/schema/digests.hpp"

namespace kvferry::detail::store {
namespace {

constexpr const char* kJournalFile = "kvferry-journal";
constexpr const char* kNewJournalFile = "kvferry-journal.new";
constexpr int kJournalFlags = O_RDWR | O_CREAT | O_APPEND | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC;
constexpr std::size_t kJournalRunBytes = std::size_t{2} * kMaxLabelBytes;
/// The id, the data's size, the label's size and the checksum.
constexpr std::size_t kEntryOverhead = 8 + 8 + 4 + 8;

void encode_entry(const ScannedRecord& entry, std::string& out) {
  const std::size_t start = out.size();
  Writer writer(out);
  writer.put(entry.id);
  writer.put(entry.data_bytes);
  writer.put(entry.label);
  writer.put(xxh64(std::string_view(out).substr(start), 0));
}

/// Returns false unless `bytes` start with a whole, valid entry.
bool decode_entry(std::string_view bytes, ScannedRecord& entry) {
  if (bytes.size() < kEntryOverhead) return false;
  const std::size_t label_bytes = from_bytes<std::uint32_t>(bytes.substr(16, 4));
  if (label_bytes > bytes.size() - kEntryOverhead) return false;
  Reader reader(bytes);
  reader.get(entry.id);
  reader.get(entry.data_bytes);
  reader.get(entry.label);
  const std::string_view checked = bytes.substr(0, kEntryOverhead - 8 + label_bytes);
  return reader.read<std::uint64_t>() == xxh64(checked, 0);
}

/// Returns up to `count` bytes.
std::string read_at(int file, std::uint64_t offset, std::size_t count) {
  std::string bytes(count, '\0');
  const ssize_t size = pread(file, bytes.data(), count, static_cast<off_t>(offset));
  bytes.resize(static_cast<std::size_t>(std::max<ssize_t>(size, 0)));
  return bytes;
}

}  // namespace

Journal::Journal(int folder)
    : folder_(folder), file_(openat(folder, kJournalFile, kJournalFlags, 0600)) {}

void Journal::replay(const std::function<void(const ScannedRecord&)>& visit) {
  bytes_ = entries_ = 0;
  for (bool more = true; more;) {
    const std::string run = read_at(file_.get(), bytes_, kJournalRunBytes);
    std::string_view left = run;
    for (ScannedRecord entry; decode_entry(left, entry); ++entries_) {
      visit(entry);
      left.remove_prefix(kEntryOverhead + entry.label.size());
      bytes_ += kEntryOverhead + entry.label.size();
    }
    more = left.size() < run.size();
  }
}

void Journal::append(std::span<const ScannedRecord> entries) {
  std::string bytes;
  for (const ScannedRecord& entry : entries) encode_entry(entry, bytes);
  // Truncating first removes what a crash or a full disk has torn.
  if (bytes.empty() || ftruncate(file_.get(), static_cast<off_t>(bytes_)) != 0 ||
      !write_all(file_.get(), std::as_bytes(std::span(bytes)))) {
    return;
  }
  bytes_ += bytes.size();
  entries_ += entries.size();
}

void Journal::compact(std::span<const std::uint64_t> live_ids) {
  struct LiveEntry {
    std::uint64_t last_use = 0;
    std::uint64_t offset = 0;
    std::size_t bytes = 0;
  };
  std::vector<LiveEntry> live(live_ids.size());
  replay([&](const ScannedRecord& entry) {
    const auto found = std::ranges::lower_bound(live_ids, entry.id);
    if (found == live_ids.end() || *found != entry.id) return;
    LiveEntry& kept = live[static_cast<std::size_t>(found - live_ids.begin())];
    if (!entry.label.empty())
      kept = {.offset = bytes_, .bytes = kEntryOverhead + entry.label.size()};
    kept.last_use = entries_;
  });
  std::erase_if(live, [](const LiveEntry& entry) { return entry.bytes == 0; });
  std::ranges::sort(live, {}, &LiveEntry::last_use);

  UniqueFd compacted(openat(folder_, kNewJournalFile, kJournalFlags | O_TRUNC, 0600));
  bool written = compacted.valid();
  std::uint64_t total = 0;
  std::string run;
  for (const LiveEntry& entry : live) {
    run += read_at(file_.get(), entry.offset, entry.bytes);
    if (run.size() < kJournalRunBytes && &entry != &live.back()) continue;
    written = written && write_all(compacted.get(), std::as_bytes(std::span(run)));
    total += std::exchange(run, {}).size();
  }
  if (!written || renameat(folder_, kNewJournalFile, folder_, kJournalFile) != 0) {
    unlinkat(folder_, kNewJournalFile, 0);
  } else {
    file_ = std::move(compacted);
    bytes_ = total;
  }
  entries_ = live.size();  // After a failure too, so that the next attempt does not come at once.
}

}  // namespace kvferry::detail::store
