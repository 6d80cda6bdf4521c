#pragma once

#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "runtime/require.hpp"

namespace kvferry::detail {

/// Owns a file descriptor. A negative value means none.
class UniqueFd {
 public:
  UniqueFd() = default;
  explicit UniqueFd(int fd) : fd_(fd) {}
  ~UniqueFd() {
    if (fd_ >= 0) close(fd_);
  }
  UniqueFd(const UniqueFd&) = delete;
  UniqueFd& operator=(const UniqueFd&) = delete;
  UniqueFd(UniqueFd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  UniqueFd& operator=(UniqueFd&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }

  [[nodiscard]] int get() const { return fd_; }
  [[nodiscard]] bool valid() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

/// Throws with errno's message unless a system call `succeeded`. `doing...` completes the message
/// "could not ...".
template <typename... Parts>
void require_system(bool succeeded, const Parts&... doing) {
  if (succeeded) return;
  const int cause = errno;
  fail(ErrorCode::system, "could not ", doing..., ": ", std::generic_category().message(cause));
}

}  // namespace kvferry::detail
