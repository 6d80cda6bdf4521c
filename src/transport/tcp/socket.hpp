#pragma once

#include <cstddef>
#include <span>
#include <utility>

#include "runtime/clock.hpp"
#include "transport/address.hpp"

namespace kvferry::detail {

/// Owns a TCP socket that never blocks. A forked child closes its copy, because the child would
/// otherwise keep a port bound, and hide its parent's death from peers.
class Socket {
 public:
  Socket() = default;
  ~Socket();
  Socket(const Socket&) = delete;
  Socket& operator=(const Socket&) = delete;
  Socket(Socket&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Socket& operator=(Socket&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }

  static Socket listen(const Address& address);
  /// Returns before the connection is made. A failure to make it shows in `send` or `receive`.
  static Socket connect(const Address& address);
  /// Returns an invalid socket and sets errno if there is no connection, or no room for one.
  [[nodiscard]] Socket accept() const;

  [[nodiscard]] bool valid() const { return fd_ >= 0; }
  [[nodiscard]] int descriptor() const { return fd_; }
  [[nodiscard]] Address local_address() const;
  /// Throws if the connection has ended.
  [[nodiscard]] Address peer_address() const;

  /// Has the kernel end an idle connection whose peer has been silent for well over `timeout`.
  void keep_alive(Duration timeout) const;

  /// Both return the bytes moved, or 0 instead of blocking. They throw `peer_lost` once the
  /// connection has ended.
  [[nodiscard]] std::size_t send(std::span<const char> bytes) const;
  [[nodiscard]] std::size_t receive(std::span<char> bytes) const;
  void end_output() const;

 private:
  explicit Socket(int fd) : fd_(fd) {}
  template <typename Open>
  static Socket adopt(const Open& open);
  static Socket open_for(const Address& address);
  void set_option(int level, int name, int value) const;

  int fd_ = -1;
};

/// Throws in a process that was forked while an agent was open. The libraries that an agent uses
/// have threads and locks that do not survive a fork.
void require_unforked();

}  // namespace kvferry::detail
