// Passing the file descriptors of a cache's segments to other processes of the same user.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <string>
#include <thread>

#include "runtime/os/unix_socket.hpp"

namespace kvferry::detail {

/// Serves on a thread of its own. Each descriptor is made when it is asked for and closed at once,
/// since a large cache has more segments than a process may have files open.
class FdServer {
 public:
  /// What it throws, `borrow` throws.
  using Supply = std::function<UniqueFd(std::uint64_t cache, std::uint64_t segment)>;

  explicit FdServer(Supply supply);
  ~FdServer();
  FdServer(const FdServer&) = delete;
  FdServer& operator=(const FdServer&) = delete;
  FdServer(FdServer&&) = delete;
  FdServer& operator=(FdServer&&) = delete;

  [[nodiscard]] const std::string& name() const { return name_.text; }

 private:
  void serve();
  void answer(UnixSocket socket) const;

  Supply supply_;
  AbstractName name_;
  UnixListener listener_;
  std::atomic<bool> stopping_{false};
  std::jthread thread_;
};

UniqueFd borrow(const std::string& fd_server, std::uint64_t cache, std::uint64_t segment);

}  // namespace kvferry::detail
