// Descriptors that a forked child does not keep. It would otherwise keep a connection open, or a
// folder locked, after its parent has died.
#pragma once

#include <functional>

namespace kvferry::detail {

/// Returns the result of `open`, which is a new descriptor or negative. A forked child closes it.
int open_unforked(const std::function<int()>& open);
/// Does nothing in a forked child, or for a negative value.
void close_unforked(int descriptor);

/// Owns a descriptor from `open_unforked`.
class UnforkedFd {
 public:
  explicit UnforkedFd(const std::function<int()>& open) : fd_(open_unforked(open)) {}
  ~UnforkedFd() { close_unforked(fd_); }
  UnforkedFd(const UnforkedFd&) = delete;
  UnforkedFd& operator=(const UnforkedFd&) = delete;
  UnforkedFd(UnforkedFd&&) = delete;
  UnforkedFd& operator=(UnforkedFd&&) = delete;

  [[nodiscard]] int get() const { return fd_; }
  [[nodiscard]] bool valid() const { return fd_ >= 0; }

 private:
  int fd_;
};

}  // namespace kvferry::detail
