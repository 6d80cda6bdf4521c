#include "runtime/os/unix_socket.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <filesystem>
#include <iterator>
#include <thread>
#include <utility>

#include "runtime/cpu/thread_pool.hpp"
#include "runtime/serialize.hpp"

namespace kvferry::detail {
namespace {

constexpr std::uint32_t kMaxFrameBytes = 1U << 29U;
// The receive buffer grows by this much as bytes arrive, so a false length cannot exhaust memory.
constexpr std::size_t kReadBytes = 1U << 20U;

/// Room for one file descriptor as a message's ancillary data.
struct alignas(cmsghdr) ControlBuffer {
  std::array<char, CMSG_SPACE(sizeof(int))> bytes{};
};

/// A `sockaddr_un`. That holds at most 107 bytes of path, so a longer path is reached through
/// /proc/self/fd and a descriptor of its directory.
class SocketAddress {
 public:
  explicit SocketAddress(const std::string& path) {
    require(!path.empty() && path.find('\0') == std::string::npos, "the address is '", path,
            "'; expected a socket's path");
    if (path.size() < sizeof address_.sun_path) {
      path.copy(address_.sun_path, path.size());
      return;
    }
    const std::filesystem::path whole(path);
    const std::string name = whole.filename();
    require(name.size() <= kMaxNameBytes, "the address is '", path,
            "'; expected a file name of up to ", kMaxNameBytes, " B in a path this long");
    // If the directory cannot be opened, the address names no file, and using the address fails.
    folder_ = UniqueFd(open(whole.parent_path().c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
    concat("/proc/self/fd/", folder_.get(), "/", name)
        .copy(address_.sun_path, sizeof address_.sun_path - 1);
  }

  explicit SocketAddress(const AbstractName& name) : SocketAddress("@" + name.text) {
    address_.sun_path[0] = '\0';
  }

  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address_); }

 private:
  static constexpr std::size_t kMaxNameBytes = 80;

  UniqueFd folder_;
  sockaddr_un address_{.sun_family = AF_UNIX, .sun_path = {}};
};

int new_socket(int flags) {
  const int opened = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | flags, 0);
  require_system(opened >= 0, "open a socket");
  return opened;
}

UniqueFd open_socket(int flags) { return UniqueFd(new_socket(flags)); }

/// Returns 0 or errno.
int try_connect(const UniqueFd& socket, const SocketAddress& address) {
  return ::connect(socket.get(), address.get(), sizeof(sockaddr_un)) == 0 ? 0 : errno;
}

UniqueFd connect_to(const SocketAddress& address, Time deadline) {
  UniqueFd socket = open_socket(SOCK_NONBLOCK);
  int cause = try_connect(socket, address);
  for (; cause == EAGAIN && Clock::now() < deadline; cause = try_connect(socket, address)) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  if (cause != 0) fail(ErrorCode::peer_lost, std::generic_category().message(cause));
  return socket;
}

bool listen_at(const UnforkedFd& socket, const SocketAddress& address) {
  return bind(socket.get(), address.get(), sizeof(sockaddr_un)) == 0 &&
         listen(socket.get(), SOMAXCONN) == 0;
}

int milliseconds_until(Time deadline) {
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
  return static_cast<int>(std::clamp<std::int64_t>(left.count(), 0, 3'600'000));
}

[[noreturn]] void fail_peer_lost() { fail(ErrorCode::peer_lost, "the connection has ended"); }

}  // namespace

UnixSocket::UnixSocket(UniqueFd connected) : socket_(std::move(connected)) {
  ucred peer{};
  socklen_t size = sizeof peer;
  require_system(getsockopt(socket_.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0,
                 "tell who is at the other end of a socket");
  if (peer.uid != geteuid()) {
    fail(ErrorCode::peer_lost, "it belongs to user ", peer.uid, ", and this process to ",
         geteuid());
  }
  process_ = UniqueFd(static_cast<int>(syscall(SYS_pidfd_open, peer.pid, 0)));
}

UnixSocket UnixSocket::connect(const std::string& path, Time deadline) {
  return UnixSocket(connect_to(SocketAddress(path), deadline));
}

UnixSocket UnixSocket::connect(const AbstractName& name, Time deadline) {
  return UnixSocket(connect_to(SocketAddress(name), deadline));
}

void UnixSocket::await(short event, Time deadline) const {
  std::array<pollfd, 2> watched{{{.fd = socket_.get(), .events = event, .revents = 0},
                                 {.fd = process_.get(), .events = POLLIN, .revents = 0}}};
  poll(watched.data(), watched.size(), milliseconds_until(deadline));
  if (watched[0].revents != 0) return;
  if (watched[1].revents != 0) fail_peer_lost();
  if (Clock::now() >= deadline) fail(ErrorCode::timeout, "it did not answer in time");
}

void UnixSocket::send(std::string_view message, Time deadline, int file) {
  require_within(std::ssize(message), 0, kMaxFrameBytes, "the size of a message");
  std::string frame = to_bytes(static_cast<std::uint32_t>(message.size())).append(message);
  ControlBuffer control;
  for (std::size_t sent = 0; sent < frame.size();) {
    iovec rest{.iov_base = &frame[sent], .iov_len = frame.size() - sent};
    msghdr header{};
    header.msg_iov = &rest;
    header.msg_iovlen = 1;
    if (sent == 0 && file >= 0) {
      header.msg_control = &control;
      header.msg_controllen = sizeof control;
      cmsghdr* rights = CMSG_FIRSTHDR(&header);
      rights->cmsg_len = CMSG_LEN(sizeof file);
      rights->cmsg_level = SOL_SOCKET;
      rights->cmsg_type = SCM_RIGHTS;
      std::memcpy(CMSG_DATA(rights), &file, sizeof file);
    }
    const ssize_t count = sendmsg(socket_.get(), &header, MSG_NOSIGNAL | MSG_DONTWAIT);
    if (count >= 0) {
      sent += static_cast<std::size_t>(count);
    } else if (errno == EAGAIN || errno == EINTR) {
      await(POLLOUT, deadline);
    } else {
      fail_peer_lost();
    }
  }
}

void UnixSocket::read(std::string& to, std::size_t bytes, Time deadline, UniqueFd* file) {
  // Spin first: a reply takes microseconds, and waking up from poll() would take longer. But a
  // server does so after every request, and may share its cores with an engine.
  constexpr Duration kLongestSpin = std::chrono::microseconds(200);
  const Time spin_end = Clock::now() + std::min(spin_time(), kLongestSpin);
  for (std::size_t have = 0; have < bytes;) {
    to.resize(std::max(to.size(), std::min(bytes, have + kReadBytes)));
    iovec rest{.iov_base = &to[have], .iov_len = to.size() - have};
    ControlBuffer control;
    msghdr header{};
    header.msg_iov = &rest;
    header.msg_iovlen = 1;
    header.msg_control = &control;
    header.msg_controllen = file == nullptr ? 0 : CMSG_LEN(sizeof(int));
    const ssize_t count = recvmsg(socket_.get(), &header, MSG_CMSG_CLOEXEC | MSG_DONTWAIT);
    if (count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR)) fail_peer_lost();
    if (count < 0) {
      if (Clock::now() >= spin_end) await(POLLIN, deadline);
      std::this_thread::yield();
      continue;
    }
    have += static_cast<std::size_t>(count);
    const cmsghdr* rights = CMSG_FIRSTHDR(&header);
    // The kernel drops a descriptor that this process has no room for, and sets only this flag.
    if (file != nullptr && rights == nullptr && (header.msg_flags & MSG_CTRUNC) != 0) {
      fail(ErrorCode::system,
           "could not receive a file descriptor: ", std::generic_category().message(EMFILE));
    }
    if (file != nullptr && rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
      int number = -1;
      std::memcpy(&number, CMSG_DATA(rights), sizeof number);
      *file = UniqueFd(number);
    }
  }
}

std::string UnixSocket::receive(Time deadline, UniqueFd* file) {
  std::string length;
  read(length, sizeof(std::uint32_t), deadline, file);
  const auto bytes = from_bytes<std::uint32_t>(length);
  if (bytes > kMaxFrameBytes) fail(ErrorCode::peer_lost, "it does not speak kvferry's protocol");
  std::string message;
  read(message, bytes, deadline, nullptr);
  return message;
}

void UnixSocket::shut_down() const { shutdown(socket_.get(), SHUT_RDWR); }

void UnixSocket::await_exit(Time deadline) const {
  pollfd watched{.fd = process_.get(), .events = POLLIN, .revents = 0};
  while (watched.revents == 0 && Clock::now() < deadline) {
    poll(&watched, 1, milliseconds_until(deadline));
  }
}

UnixListener::UnixListener(std::string path)
    : path_(std::move(path)), socket_([] { return new_socket(0); }) {
  const SocketAddress address(path_);
  struct stat status{};
  if (lstat(path_.c_str(), &status) == 0) {
    require(S_ISSOCK(status.st_mode), "the address is '", path_,
            "', which exists and is no socket");
    require(try_connect(open_socket(SOCK_NONBLOCK), address) == ECONNREFUSED, "the address '",
            path_, "' is in use by another server");
    unlink(path_.c_str());
  }
  // The file inherits the socket's mode when bind() creates it, so other users never have access.
  require_system(fchmod(socket_.get(), 0600) == 0 && listen_at(socket_, address) &&
                     lstat(path_.c_str(), &status) == 0,
                 "listen at '", path_, "'");
  inode_ = status.st_ino;
  path_ = std::filesystem::absolute(path_);
}

UnixListener::UnixListener(const AbstractName& name) : socket_([] { return new_socket(0); }) {
  require_system(listen_at(socket_, SocketAddress(name)), "listen at '@", name.text, "'");
}

UnixListener::~UnixListener() {
  struct stat status{};
  if (lstat(path_.c_str(), &status) == 0 && status.st_ino == inode_) unlink(path_.c_str());
}

UniqueFd UnixListener::accept() const {
  return UniqueFd(accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC));
}

void UnixListener::shut_down() const { shutdown(socket_.get(), SHUT_RDWR); }

}  // namespace kvferry::detail
