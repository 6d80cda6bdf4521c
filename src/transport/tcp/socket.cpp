#include "transport/tcp/socket.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include <algorithm>
#include <atomic>

#include "runtime/os/unforked_fd.hpp"
#include "runtime/os/unique_fd.hpp"
#include "transport/link.hpp"

namespace kvferry::detail {
namespace {

/// No Socket is destroyed in a forked child, so there these stay as the parent had them.
struct OpenSockets {
  static OpenSockets& get() {
    static OpenSockets sockets;
    return sockets;
  }

  std::atomic<int> count{0};
  std::atomic<pid_t> process{0};  ///< The one that opened the first of them.
};

[[noreturn]] void fail_with_errno() { throw peer_gone(std::generic_category().message(errno)); }

std::size_t bytes_moved(ssize_t count) {
  if (count >= 0) return static_cast<std::size_t>(count);
  if (errno != EAGAIN && errno != EINTR) fail_with_errno();
  return 0;
}

Address query_address(int socket, decltype(&getsockname) query) {
  sockaddr_storage found{};
  socklen_t size = sizeof found;
  if (query(socket, reinterpret_cast<sockaddr*>(&found), &size) != 0) fail_with_errno();
  return Address(found);
}

}  // namespace

template <typename Open>
Socket Socket::adopt(const Open& open) {
  const int descriptor = open_unforked(open);
  if (descriptor >= 0 && OpenSockets::get().count == 0) OpenSockets::get().process = getpid();
  if (descriptor >= 0) ++OpenSockets::get().count;
  return Socket(descriptor);
}

Socket::~Socket() {
  if (!valid()) return;
  close_unforked(fd_);
  --OpenSockets::get().count;
}

Socket Socket::open_for(const Address& address) {
  Socket opened = adopt([&] {
    return socket(address.native()->sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  });
  require_system(opened.valid(), "open a socket");
  opened.set_option(IPPROTO_TCP, TCP_NODELAY, 1);  // Accepted sockets inherit it.
  return opened;
}

void Socket::set_option(int level, int name, int value) const {
  setsockopt(fd_, level, name, &value, sizeof value);
}

Socket Socket::listen(const Address& address) {
  Socket opened = open_for(address);
  opened.set_option(SOL_SOCKET, SO_REUSEADDR, 1);
  require_system(bind(opened.fd_, address.native(), address.size()) == 0 &&
                     ::listen(opened.fd_, SOMAXCONN) == 0,
                 "listen on ", address.text());
  return opened;
}

Socket Socket::connect(const Address& address) {
  Socket opened = open_for(address);
  if (::connect(opened.fd_, address.native(), address.size()) != 0 && errno != EINPROGRESS)
    fail_with_errno();
  return opened;
}

Socket Socket::accept() const {
  return adopt([this] { return accept4(fd_, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
}

Address Socket::local_address() const { return query_address(fd_, getsockname); }
Address Socket::peer_address() const { return query_address(fd_, getpeername); }

void Socket::keep_alive(Duration timeout) const {
  constexpr int kIdleSeconds = 60;
  constexpr int kProbes = 6;
  constexpr double kMaxIntervalSeconds = 32767;
  set_option(SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(IPPROTO_TCP, TCP_KEEPIDLE, kIdleSeconds);
  set_option(IPPROTO_TCP, TCP_KEEPCNT, kProbes);
  set_option(
      IPPROTO_TCP, TCP_KEEPINTVL,
      static_cast<int>(std::clamp(2 * seconds(timeout) / kProbes, 1.0, kMaxIntervalSeconds)));
}

std::size_t Socket::send(std::span<const char> bytes) const {
  return bytes_moved(::send(fd_, bytes.data(), bytes.size(), MSG_NOSIGNAL));
}

std::size_t Socket::receive(std::span<char> bytes) const {
  const ssize_t count = recv(fd_, bytes.data(), bytes.size(), 0);
  if (count == 0) throw peer_gone("it closed the connection");
  return bytes_moved(count);
}

void Socket::end_output() const { shutdown(fd_, SHUT_WR); }

void require_unforked() {
  require(OpenSockets::get().count == 0 || OpenSockets::get().process == getpid(),
          "this process was forked while an agent was open; fork before making an agent, or spawn "
          "the process");
}

}  // namespace kvferry::detail
