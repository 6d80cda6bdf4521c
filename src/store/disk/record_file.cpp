#include "store/disk/record_file.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cstdio>

#include "runtime/os/unique_fd.hpp"
#include "store/schema/digests.hpp"

namespace kvferry::detail::store {
namespace {

constexpr std::array kMagic{'k', 'v', 'f', 'e', 'r', 'r', 'y', '\0'};
/// Version 2 adds packed parts.
constexpr std::uint32_t kRecordVersion = 2;
constexpr std::size_t kChecksumRunBytes = 256U << 10U;

struct RecordHeader {
  std::array<char, 8> magic = kMagic;
  std::uint32_t version = kRecordVersion;
  std::uint32_t label_bytes = 0;
  std::uint64_t data_bytes = 0;
  std::uint64_t label_checksum = 0;
  std::uint64_t data_checksum = 0;
};
static_assert(sizeof(RecordHeader) == kRecordHeaderBytes);

std::string_view as_text(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

/// A lack of descriptors or memory says nothing about the file.
TierStatus status_from_errno() {
  return errno == EMFILE || errno == ENFILE || errno == ENOMEM ? TierStatus::unreachable
                                                               : TierStatus::missing;
}

TierStatus read_all(int file, std::span<std::byte> to) {
  while (!to.empty()) {
    const ssize_t count = read(file, to.data(), to.size());
    if (count == 0) return TierStatus::damaged;
    if (count < 0 && errno != EINTR) return status_from_errno();
    to = to.subspan(static_cast<std::size_t>(std::max<ssize_t>(count, 0)));
  }
  return TierStatus::ok;
}

/// A record's file. `open` reads and checks the header and label, and stops where the data begins.
struct RecordFile {
  UniqueFd file;
  RecordHeader header;
  std::string label;

  TierStatus open(int folder, std::string_view name) {
    file = UniqueFd(openat(folder, record_path(name).c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
    struct stat file_info{};
    if (!file.valid() || fstat(file.get(), &file_info) != 0) return status_from_errno();
    TierStatus status = read_all(file.get(), std::as_writable_bytes(std::span(&header, 1)));
    if (status != TierStatus::ok) return status;
    if (header.magic != kMagic || header.version == 0 || header.version > kRecordVersion ||
        header.label_bytes > kMaxLabelBytes ||
        header.data_bytes !=
            static_cast<std::uint64_t>(file_info.st_size) - sizeof header - header.label_bytes) {
      return TierStatus::damaged;
    }
    label.resize(header.label_bytes);
    status = read_all(file.get(), std::as_writable_bytes(std::span(label)));
    return status == TierStatus::ok && xxh64(label, 0) != header.label_checksum
               ? TierStatus::damaged
               : status;
  }
};

UniqueFd create_temporary(int folder, const std::string& name) {
  const auto create = [&] {
    return UniqueFd(openat(folder, record_path(name, kTemporarySuffix).c_str(),
                           O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  };
  UniqueFd file = create();
  if (file.valid() || errno != ENOENT) return file;
  if (mkdirat(folder, subfolder_of(name).c_str(), 0700) != 0 && errno != EEXIST) return file;
  return create();
}

}  // namespace

bool write_all(int file, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = write(file, bytes.data(), bytes.size());
    if (count < 0 && errno != EINTR) return false;
    bytes = bytes.subspan(static_cast<std::size_t>(std::max<ssize_t>(count, 0)));
  }
  return true;
}

// No fsync is needed: the writes of a killed process still reach the disk, and a file that a power
// cut tears fails its checksum.
TierStatus write_record(int folder, const TierObject& record) {
  const std::string_view data = as_text(record.data);
  RecordHeader header{.label_bytes = static_cast<std::uint32_t>(record.label.size()),
                      .data_bytes = data.size(),
                      .label_checksum = xxh64(record.label, 0)};
  header.data_checksum = header.label_checksum;
  for (std::size_t at = 0; at < data.size(); at += kChecksumRunBytes)
    header.data_checksum = xxh64(data.substr(at, kChecksumRunBytes), header.data_checksum);
  const std::string temporary = record_path(record.name, kTemporarySuffix);
  const UniqueFd file = create_temporary(folder, record.name);
  if (file.valid() && write_all(file.get(), std::as_bytes(std::span(&header, 1))) &&
      write_all(file.get(), std::as_bytes(std::span(record.label))) &&
      write_all(file.get(), record.data) &&
      renameat(folder, temporary.c_str(), folder, record_path(record.name).c_str()) == 0) {
    return TierStatus::ok;
  }
  const bool full = errno == ENOSPC || errno == EDQUOT;
  unlinkat(folder, temporary.c_str(), 0);
  return full ? TierStatus::full : TierStatus::unreachable;
}

TierStatus read_record(int folder, const TierObject& record) {
  using enum TierStatus;
  const std::span<std::byte> data = record.data;
  RecordFile opened;
  if (const TierStatus status = opened.open(folder, record.name); status != ok) return status;
  if (opened.label != record.label || opened.header.data_bytes != data.size()) return damaged;
  posix_fadvise(opened.file.get(), 0, 0, POSIX_FADV_SEQUENTIAL);
  std::uint64_t checksum = opened.header.label_checksum;
  for (std::size_t at = 0; at < data.size(); at += kChecksumRunBytes) {
    const std::span<std::byte> run =
        data.subspan(at, std::min(kChecksumRunBytes, data.size() - at));
    if (const TierStatus status = read_all(opened.file.get(), run); status != ok) return status;
    checksum = xxh64(as_text(run), checksum);
  }
  return checksum == opened.header.data_checksum ? ok : damaged;
}

RecordSummary summarize_record(int folder, std::string_view name) {
  RecordFile opened;
  const TierStatus status = opened.open(folder, name);
  return {.status = status, .label = opened.label, .data_bytes = opened.header.data_bytes};
}

}  // namespace kvferry::detail::store
