// Messages over Unix sockets between one user's processes.
#pragma once

#include <sys/types.h>

#include <string>
#include <string_view>

#include "runtime/clock.hpp"
#include "runtime/os/unique_fd.hpp"

namespace kvferry::detail {

/// An address that is no file, and so vanishes with its socket. It holds within one network
/// namespace.
struct AbstractName {
  std::string text;
};

/// Its calls throw `peer_lost` or `timeout`, after which it is of no more use.
class UnixSocket {
 public:
  /// Throws unless the other end is this user's.
  explicit UnixSocket(UniqueFd connected);
  static UnixSocket connect(const std::string& path, Time deadline);
  static UnixSocket connect(const AbstractName& name, Time deadline);

  /// A copy of `file` goes along, unless that is negative.
  void send(std::string_view message, Time deadline, int file = -1);
  std::string receive(Time deadline, UniqueFd* file = nullptr);

  /// From any thread: makes its calls fail.
  void shut_down() const;
  /// Returns once the other process is wholly gone, or at the deadline.
  void await_exit(Time deadline) const;

 private:
  void await(short event, Time deadline) const;
  void read(std::string& to, std::size_t bytes, Time deadline, UniqueFd* file);

  UniqueFd socket_;
  UniqueFd process_;  ///< Tells of the peer's death even if a forked child has its socket.
};

/// Listens at a path that only this user may open, and removes it at the end.
class UnixListener {
 public:
  /// Replaces a socket that a killed server left, and nothing else.
  explicit UnixListener(std::string path);
  explicit UnixListener(const AbstractName& name);
  ~UnixListener();
  UnixListener(const UnixListener&) = delete;
  UnixListener& operator=(const UnixListener&) = delete;
  UnixListener(UnixListener&&) = delete;
  UnixListener& operator=(UnixListener&&) = delete;

  /// Waits for a connection. It is not valid after a failure, or `shut_down`.
  [[nodiscard]] UniqueFd accept() const;
  void shut_down() const;

 private:
  std::string path_;
  UniqueFd socket_;
  ino_t inode_ = 0;
};

}  // namespace kvferry::detail
