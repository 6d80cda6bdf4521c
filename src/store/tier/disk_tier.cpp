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
constexpr std::string_view kWhole = ".kvpart";
constexpr std::string_view kUnfinished = ".kvtemp";
constexpr std::size_t kIdDigits = 16;
constexpr std::size_t kSummedBytes = 256U << 10U;
constexpr std::uint32_t kMaxLabelBytes = 1U << 20U;
constexpr std::uint64_t kFileBlockBytes = 4096;

struct Header {
  std::array<char, 8> magic = kMagic;
  std::uint32_t version = kDiskVersion;
  std::uint32_t label_bytes = 0;
  std::uint64_t data_bytes = 0;
  std::uint64_t label_sum = 0;
  std::uint64_t data_sum = 0;
};
static_assert(sizeof(Header) == 40);

std::string name_of(std::uint64_t id, std::string_view suffix) {
  return concat(std::hex, std::setfill('0'), std::setw(kIdDigits), id, suffix);
}

/// 0 for a file that is not ours.
std::uint64_t id_in(std::string_view name, std::string_view suffix) {
  std::uint64_t id = 0;
  std::from_chars(name.data(), name.data() + name.size(), id, 16);
  return id >> 63U == 0 && name == name_of(id, suffix) ? id : 0;
}

std::string_view text_of(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

Status failure() {
  return errno == EMFILE || errno == ENFILE || errno == ENOMEM ? Status::later : Status::failed;
}

Status read_all(int file, std::span<std::byte> to) {
  while (!to.empty()) {
    const ssize_t count = read(file, to.data(), to.size());
    if (count == 0) return Status::corrupt;
    if (count < 0 && errno != EINTR) return failure();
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

/// A record's file, read up to its data.
struct Opened {
  UniqueFd file;
  Header header;
  std::string label;

  Status open(int folder, std::uint64_t id) {
    file = UniqueFd(openat(folder, name_of(id, kWhole).c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
    struct stat facts{};
    if (!file.valid() || fstat(file.get(), &facts) != 0) return failure();
    Status status = read_all(file.get(), std::as_writable_bytes(std::span(&header, 1)));
    if (status != Status::ok) return status;
    if (header.magic != kMagic || header.version != kDiskVersion ||
        header.label_bytes > kMaxLabelBytes ||
        header.data_bytes !=
            static_cast<std::uint64_t>(facts.st_size) - sizeof header - header.label_bytes) {
      return Status::corrupt;
    }
    label.resize(header.label_bytes);
    status = read_all(file.get(), std::as_writable_bytes(std::span(label)));
    return status == Status::ok && xxh64(label, 0) != header.label_sum ? Status::corrupt : status;
  }
};

class DiskTier final : public Tier {
 public:
  DiskTier(const std::string& path, std::int64_t page_tokens) : folder_(path, page_tokens) {}

  [[nodiscard]] std::uint64_t footprint(std::uint64_t label_bytes,
                                        std::uint64_t data_bytes) const override {
    const std::uint64_t bytes = sizeof(Header) + label_bytes + data_bytes;
    return (bytes + kFileBlockBytes - 1) / kFileBlockBytes * kFileBlockBytes;
  }

  void scan(const std::function<void(const Record&)>& visit) override {
    for (const std::string& name : names()) {
      if (id_in(name, kUnfinished) != 0) unlinkat(folder_.get(), name.c_str(), 0);
      const std::uint64_t id = id_in(name, kWhole);
      if (id == 0) continue;
      last_id_ = std::max(last_id_.load(), id);
      Opened opened;
      const Status status = opened.open(folder_.get(), id);
      visit({.status = status,
             .id = id,
             .label = opened.label,
             .data_bytes = opened.header.data_bytes});
    }
  }

  // No fsync: a killed process loses nothing by that, and what a power cut tears fails its
  // checksum.
  Record write(std::string_view label, std::span<const std::byte> data) override {
    Header header{.label_bytes = static_cast<std::uint32_t>(label.size()),
                  .data_bytes = data.size(),
                  .label_sum = xxh64(label, 0)};
    header.data_sum = header.label_sum;
    for (std::size_t at = 0; at < data.size(); at += kSummedBytes) {
      header.data_sum = xxh64(text_of(data).substr(at, kSummedBytes), header.data_sum);
    }
    const std::uint64_t id = ++last_id_;
    const std::string name = name_of(id, kUnfinished);
    const int folder = folder_.get();
    const UniqueFd file(
        openat(folder, name.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
    if (file.valid() && write_all(file.get(), std::as_bytes(std::span(&header, 1))) &&
        write_all(file.get(), std::as_bytes(std::span(label))) && write_all(file.get(), data) &&
        renameat(folder, name.c_str(), folder, name_of(id, kWhole).c_str()) == 0) {
      return {.id = id};
    }
    const bool full = errno == ENOSPC || errno == EDQUOT;
    unlinkat(folder, name.c_str(), 0);
    return {.status = full ? Status::full : Status::failed};
  }

  Status read(std::uint64_t id, std::string_view label, std::span<std::byte> data) override {
    Opened opened;
    if (const Status status = opened.open(folder_.get(), id); status != Status::ok) return status;
    if (opened.label != label || opened.header.data_bytes != data.size()) return Status::corrupt;
    posix_fadvise(opened.file.get(), 0, 0, POSIX_FADV_SEQUENTIAL);
    std::uint64_t sum = opened.header.label_sum;
    for (std::size_t at = 0; at < data.size(); at += kSummedBytes) {
      const std::span<std::byte> part = data.subspan(at, std::min(kSummedBytes, data.size() - at));
      if (const Status status = read_all(opened.file.get(), part); status != Status::ok)
        return status;
      sum = xxh64(text_of(part), sum);
    }
    return sum == opened.header.data_sum ? Status::ok : Status::corrupt;
  }

  void erase(std::uint64_t id) override { unlinkat(folder_.get(), name_of(id, kWhole).c_str(), 0); }

 private:
  [[nodiscard]] std::vector<std::string> names() const {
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
