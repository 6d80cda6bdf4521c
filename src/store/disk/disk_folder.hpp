// The disk tier's folder, with its lock and its format file.
#pragma once

#include <cstdint>
#include <string>

#include "runtime/os/unforked_fd.hpp"

namespace kvferry::detail::store {

/// Version 2 adds packed parts, and version 3 subfolders and the journal.
constexpr int kDiskVersion = 3;

/// Opens or creates a folder, checks its format, and keeps other stores out until destruction.
class DiskFolder {
 public:
  DiskFolder(const std::string& path, std::int64_t page_tokens);
  ~DiskFolder();
  DiskFolder(const DiskFolder&) = delete;
  DiskFolder& operator=(const DiskFolder&) = delete;
  DiskFolder(DiskFolder&&) = delete;
  DiskFolder& operator=(DiskFolder&&) = delete;

  /// The folder's descriptor, for `openat`.
  [[nodiscard]] int get() const { return folder_.get(); }

 private:
  UnforkedFd folder_;
};

}  // namespace kvferry::detail::store
