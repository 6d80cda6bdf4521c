// Length-prefixed messages over Unix sockets, between processes of the same user.
#pragma once

#include <sys/types.h>

#include <string>
#include <string_view>

#include "runtime/clock.hpp"
#include "runtime/os/unforked_fd.hpp"
#include "runtime/os/unique_fd.hpp"

namespace kvferry::detail {

/// An address in Linux's abstract socket namespace. It has no file, vanishes with its socket, and
/// is visible only within one network namespace.
struct AbstractName {
  std::string text;
};

/// A connected socket. Calls throw `peer_lost` or `timeout`, after which the socket is unusable.
class UnixSocket {
 public:
  /// Throws unless the peer process belongs to the same user.
  explicit UnixSocket(UniqueFd connected);
  static UnixSocket connect(const std::string& path, Time deadline);
  static UnixSocket connect(const AbstractName& name, Time deadline);

  /// Also passes the descriptor `file` to the peer, unless `file` is negative.
  void send(std::string_view message, Time deadline, int file = -1);
  std::string receive(Time deadline, UniqueFd* file = nullptr);

  /// Makes current and later calls fail. May be called from any thread.
  void shut_down() const;
  /// Returns once the peer process has exited, or at the deadline.
  void await_exit(Time deadline) const;

 private:
  void await(short event, Time deadline) const;
  void read(std::string& to, std::size_t bytes, Time deadline, UniqueFd* file);

  UniqueFd socket_;
  /// A pidfd, which reports the peer's exit even if its forked child keeps the socket open.
  UniqueFd process_;
};

/// Listens at a path that only this user may open, and removes the path on destruction.
class UnixListener {
 public:
  /// Replaces a stale socket that a killed server left at `path`, but never any other file.
  explicit UnixListener(std::string path);
  explicit UnixListener(const AbstractName& name);
  ~UnixListener();
  UnixListener(const UnixListener&) = delete;
  UnixListener& operator=(const UnixListener&) = delete;
  UnixListener(UnixListener&&) = delete;
  UnixListener& operator=(UnixListener&&) = delete;

  /// Waits for a connection. Returns an invalid descriptor after a failure or `shut_down`.
  [[nodiscard]] UniqueFd accept() const;
  void shut_down() const;

 private:
  std::string path_;
  UnforkedFd socket_;  ///< A forked child would make the address look in use.
  ino_t inode_ = 0;
};

}  // namespace kvferry::detail
