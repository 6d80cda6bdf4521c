#include "store/tier/disk_tier.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <charconv>
#include <cstdio>
#include <iomanip>
#include <optional>
#include <vector>

#include "store/schema/digests.hpp"
#include "store/tier/disk_folder.hpp"

namespace kvferry::detail::store {
namespace {

using Status = Tier::Status;

constexpr std::array kMagic{'k', 'v', 'f', 'e', 'r', 'r', 'y', '\0'};
constexpr std::string_view kRecordSuffix = ".kvpart";
constexpr std::string_view kTemporarySuffix = ".kvtemp";
constexpr std::size_t kIdDigits = 16;
constexpr std::size_t kChecksumRunBytes = 256U << 10U;
constexpr std::uint32_t kMaxLabelBytes = 1U << 20U;
constexpr std::uint64_t kFileBlockBytes = 4096;

struct RecordHeader {
  std::array<char, 8> magic = kMagic;
  std::uint32_t version = kDiskVersion;
  std::uint32_t label_bytes = 0;
  std::uint64_t data_bytes = 0;
  std::uint64_t label_checksum = 0;
  std::uint64_t data_checksum = 0;
};
static_assert(sizeof(RecordHeader) == 40);

std::string file_name(std::uint64_t id, std::string_view suffix) {
  return concat(std::hex, std::setfill('0'), std::setw(kIdDigits), id, suffix);
}

/// The id in a name that `file_name` made with this suffix, or 0 for any other name.
std::uint64_t parse_id(std::string_view name, std::string_view suffix) {
  std::uint64_t id = 0;
  std::from_chars(name.data(), name.data() + name.size(), id, 16);
  return id >> 63U == 0 && name == file_name(id, suffix) ? id : 0;
}

std::string_view as_text(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

Status status_from_errno() {
  return errno == EMFILE || errno == ENFILE || errno == ENOMEM ? Status::transient : Status::failed;
}

Status read_all(int file, std::span<std::byte> to) {
  while (!to.empty()) {
    const ssize_t count = read(file, to.data(), to.size());
    if (count == 0) return Status::corrupt;
    if (count < 0 && errno != EINTR) return status_from_errno();
    to = to.subspan(static_cast<std::size_t>(std::max<ssize_t>(count, 0)));
  }
  return Status::ok;
}

bool write_all(int file, std::span<const std::byte> from) {
  while (!from.empty()) {
    const ssize_t count = write(file, from.data(), from.size());
    if (count < 0 && errno != EINTR) return false;
    from = from.subspan(static_cast<std::size_t>(std::max<ssize_t>(count, 0)));
  }
  return true;
}

/// A record's file. `open` reads and checks the header and label, and stops where the data begins.
struct RecordFile {
  UniqueFd file;
  RecordHeader header;
  std::string label;

  Status open(int folder, std::uint64_t id) {
    file = UniqueFd(
        openat(folder, file_name(id, kRecordSuffix).c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
    struct stat file_info{};
    if (!file.valid() || fstat(file.get(), &file_info) != 0) return status_from_errno();
    Status status = read_all(file.get(), std::as_writable_bytes(std::span(&header, 1)));
    if (status != Status::ok) return status;
    if (header.magic != kMagic || header.version != kDiskVersion ||
        header.label_bytes > kMaxLabelBytes ||
        header.data_bytes !=
            static_cast<std::uint64_t>(file_info.st_size) - sizeof header - header.label_bytes) {
      return Status::corrupt;
    }
    label.resize(header.label_bytes);
    status = read_all(file.get(), std::as_writable_bytes(std::span(label)));
    return status == Status::ok && xxh64(label, 0) != header.label_checksum ? Status::corrupt
                                                                            : status;
  }
};

class DiskTier final : public Tier {
 public:
  DiskTier(const std::string& path, std::int64_t page_tokens) : folder_(path, page_tokens) {}

  [[nodiscard]] std::uint64_t footprint(std::uint64_t label_bytes,
                                        std::uint64_t data_bytes) const override {
    const std::uint64_t bytes = sizeof(RecordHeader) + label_bytes + data_bytes;
    return (bytes + kFileBlockBytes - 1) / kFileBlockBytes * kFileBlockBytes;
  }

  void scan(const std::function<void(const Record&)>& visit) override {
    for (const std::string& name : list_files()) {
      if (parse_id(name, kTemporarySuffix) != 0) unlinkat(folder_.get(), name.c_str(), 0);
      const std::uint64_t id = parse_id(name, kRecordSuffix);
      if (id == 0) continue;
      last_id_ = std::max(last_id_.load(), id);
      RecordFile record;
      const Status status = record.open(folder_.get(), id);
      visit({.status = status,
             .id = id,
             .label = record.label,
             .data_bytes = record.header.data_bytes});
    }
  }

  // No fsync is needed: the writes of a killed process still reach the disk, and a file that a
  // power cut tears fails its checksum.
  Record write(std::string_view label, std::span<const std::byte> data) override {
    RecordHeader header{.label_bytes = static_cast<std::uint32_t>(label.size()),
                        .data_bytes = data.size(),
                        .label_checksum = xxh64(label, 0)};
    header.data_checksum = header.label_checksum;
    for (std::size_t at = 0; at < data.size(); at += kChecksumRunBytes) {
      header.data_checksum =
          xxh64(as_text(data).substr(at, kChecksumRunBytes), header.data_checksum);
    }
    const std::uint64_t id = ++last_id_;
    const std::string name = file_name(id, kTemporarySuffix);
    const int folder = folder_.get();
    const UniqueFd file(
        openat(folder, name.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
    if (file.valid() && write_all(file.get(), std::as_bytes(std::span(&header, 1))) &&
        write_all(file.get(), std::as_bytes(std::span(label))) && write_all(file.get(), data) &&
        renameat(folder, name.c_str(), folder, file_name(id, kRecordSuffix).c_str()) == 0) {
      return {.id = id};
    }
    const bool full = errno == ENOSPC || errno == EDQUOT;
    unlinkat(folder, name.c_str(), 0);
    return {.status = full ? Status::full : Status::failed};
  }

  Status read(std::uint64_t id, std::string_view label, std::span<std::byte> data) override {
    RecordFile record;
    if (const Status status = record.open(folder_.get(), id); status != Status::ok) return status;
    if (record.label != label || record.header.data_bytes != data.size()) return Status::corrupt;
    posix_fadvise(record.file.get(), 0, 0, POSIX_FADV_SEQUENTIAL);
    std::uint64_t checksum = record.header.label_checksum;
    for (std::size_t at = 0; at < data.size(); at += kChecksumRunBytes) {
      const std::span<std::byte> run =
          data.subspan(at, std::min(kChecksumRunBytes, data.size() - at));
      if (const Status status = read_all(record.file.get(), run); status != Status::ok)
        return status;
      checksum = xxh64(as_text(run), checksum);
    }
    return checksum == record.header.data_checksum ? Status::ok : Status::corrupt;
  }

  void erase(std::uint64_t id) override {
    unlinkat(folder_.get(), file_name(id, kRecordSuffix).c_str(), 0);
  }

 private:
  [[nodiscard]] std::vector<std::string> list_files() const {
    const std::unique_ptr<DIR, int (*)(DIR*)> listing(
        fdopendir(openat(folder_.get(), ".", O_RDONLY | O_CLOEXEC)), closedir);
    require_system(listing != nullptr, "list the disk tier's folder");
    std::vector<std::string> found;
    // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread has this listing.
    while (const dirent* entry = readdir(listing.get())) found.emplace_back(entry->d_name);
    return found;
  }

  DiskFolder folder_;
  std::atomic<std::uint64_t> last_id_{0};
};

}  // namespace

std::unique_ptr<Tier> open_disk_tier(const std::string& path, std::int64_t page_tokens) {
  return std::make_unique<DiskTier>(path, page_tokens);
}

}  // namespace kvferry::detail::store
