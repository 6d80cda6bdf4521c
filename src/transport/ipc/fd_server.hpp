// Passes the file descriptors of a cache's segments, or of an arena, to other processes of the same
// user.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <string>
#include <thread>

#include "runtime/os/unix_socket.hpp"

namespace kvferry::detail {

/// Answers `fetch_segment_fd` on a thread of its own. Each descriptor is opened on request and
/// closed at once, because a large cache has more segments than a process may have open files.
class FdServer {
 public:
  /// Opens a segment's descriptor. If the callback throws, the client's `fetch_segment_fd` throws
  /// an error with the same text.
  using OpenSegment = std::function<UniqueFd(std::uint64_t cache, std::uint64_t segment)>;

  explicit FdServer(OpenSegment open_segment);
  ~FdServer();
  FdServer(const FdServer&) = delete;
  FdServer& operator=(const FdServer&) = delete;
  FdServer(FdServer&&) = delete;
  FdServer& operator=(FdServer&&) = delete;

  [[nodiscard]] const std::string& name() const { return name_.text; }

 private:
  void serve();
  void answer(UnixSocket socket) const;

  OpenSegment open_segment_;
  AbstractName name_;
  UnixListener listener_;
  std::atomic<bool> stopping_{false};
  std::jthread thread_;
};

/// The client's side: asks the FdServer named `fd_server` for one segment's descriptor. Blocks for
/// up to 5 s, and throws on failure.
UniqueFd fetch_segment_fd(const std::string& fd_server, std::uint64_t cache, std::uint64_t segment);

}  // namespace kvferry::detail
