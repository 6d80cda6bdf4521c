#pragma once

#include <cstdint>
#include <string>

#include "runtime/os/unique_fd.hpp"

namespace kvferry::detail::store {

constexpr int kDiskVersion = 1;

/// The disk tier's folder: made if need be, of this format, and locked for as long as this lives.
class DiskFolder {
 public:
  DiskFolder(const std::string& path, std::int64_t page_tokens);
  ~DiskFolder();
  DiskFolder(const DiskFolder&) = delete;
  DiskFolder& operator=(const DiskFolder&) = delete;
  DiskFolder(DiskFolder&&) = delete;
  DiskFolder& operator=(DiskFolder&&) = delete;

  [[nodiscard]] int get() const { return folder_.get(); }

 private:
  UniqueFd folder_;
};

}  // namespace kvferry::detail::store
