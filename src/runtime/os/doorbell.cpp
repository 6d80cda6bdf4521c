#include "runtime/os/doorbell.hpp"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>

namespace kvferry::detail {

Doorbell::Doorbell() : event_fd_(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)) {
  if (event_fd_ < 0) {
    fail(ErrorCode::system, "could not open an eventfd: ", std::generic_category().message(errno));
  }
}

Doorbell::~Doorbell() { close(event_fd_); }

// `ring` and `sleep` each set their own flag before reading the other's, so no wake-up is lost.
void Doorbell::ring() noexcept {
  rung_.store(true);
  if (sleeping_.load()) eventfd_write(event_fd_, 1);
}

void Doorbell::sleep(int descriptor, Time deadline) noexcept {
  sleeping_.store(true);
  if (!rung_.load()) {
    std::array<pollfd, 2> watched{{{.fd = event_fd_, .events = POLLIN, .revents = 0},
                                   {.fd = descriptor, .events = POLLIN, .revents = 0}}};
    const auto left = std::max(deadline - Clock::now(), Duration::zero());
    const auto whole = std::chrono::duration_cast<std::chrono::seconds>(left);
    const timespec limit{.tv_sec = whole.count(),
                         .tv_nsec = std::chrono::nanoseconds(left - whole).count()};
    ppoll(watched.data(), watched.size(), deadline == kNever ? nullptr : &limit, nullptr);
    eventfd_t rings = 0;
    if (watched[0].revents != 0) eventfd_read(event_fd_, &rings);
  }
  sleeping_.store(false);
}

}  // namespace kvferry::detail
