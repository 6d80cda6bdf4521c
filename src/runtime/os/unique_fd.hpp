#pragma once

#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "runtime/require.hpp"

namespace kvferry::detail {

/// Owns a file descriptor, or none if that is negative.
class UniqueFd {
 public:
  UniqueFd() = default;
  explicit UniqueFd(int number) : number_(number) {}
  ~UniqueFd() {
    if (number_ >= 0) close(number_);
  }
  UniqueFd(const UniqueFd&) = delete;
  UniqueFd& operator=(const UniqueFd&) = delete;
  UniqueFd(UniqueFd&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  UniqueFd& operator=(UniqueFd&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }

  [[nodiscard]] int get() const { return number_; }
  [[nodiscard]] bool valid() const { return number_ >= 0; }

 private:
  int number_ = -1;
};

/// Checks a system call. `doing...` completes "could not".
template <typename... Parts>
void require_system(bool succeeded, const Parts&... doing) {
  if (succeeded) return;
  const int cause = errno;
  fail(ErrorCode::system, "could not ", doing..., ": ", std::generic_category().message(cause));
}

}  // namespace kvferry::detail
