#include "runtime/os/event_loop.hpp"

#include <sys/epoll.h>

#include <array>
#include <span>

namespace kvferry::detail {
namespace {

constexpr int kMaxEventsPerPoll = 64;

}  // namespace

EventLoop::EventLoop(Doorbell& doorbell)
    : doorbell_(&doorbell), epoll_(epoll_create1(EPOLL_CLOEXEC)) {
  require_system(epoll_.valid(), "open an epoll descriptor");
}

void EventLoop::control(int operation, int descriptor, std::uint32_t serial, Interest interest) {
  epoll_event event{
      .events = interest == Interest::input ? EPOLLIN : EPOLLIN | EPOLLOUT,
      .data = {.u64 = std::uint64_t{serial} << 32U | static_cast<std::uint32_t>(descriptor)}};
  require_system(epoll_ctl(epoll_.get(), operation, descriptor, &event) == 0, "watch a descriptor");
}

EventLoop::Subscription EventLoop::watch(int descriptor, Callback on_ready) {
  control(EPOLL_CTL_ADD, descriptor, ++last_watch_, Interest::input);
  watches_[descriptor] = {.serial = last_watch_,
                          .on_ready = std::make_shared<Callback>(std::move(on_ready))};
  return {this, [this, descriptor](void* /*loop*/) {
            epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, descriptor, nullptr);
            watches_.erase(descriptor);
          }};
}

void EventLoop::set_interest(int descriptor, Interest interest) {
  control(EPOLL_CTL_MOD, descriptor, watches_.at(descriptor).serial, interest);
}

EventLoop::Subscription EventLoop::at(Time time, Callback on_time) {
  const std::pair key(time, ++last_timer_);
  timers_[key] = std::move(on_time);
  return {this, [this, key](void* /*loop*/) { timers_.erase(key); }};
}

void EventLoop::post(Callback work) {
  // Rings under the lock: once the work can run, the loop's owner may destroy the doorbell.
  const std::scoped_lock lock(mutex_);
  posted_.push_back(std::move(work));
  has_posted_.store(true);
  doorbell_->ring();
}

bool EventLoop::poll() {
  std::vector<Callback> posted;
  if (has_posted_.load()) {
    const std::scoped_lock lock(mutex_);
    has_posted_.store(false);
    std::swap(posted, posted_);
  }
  std::array<epoll_event, kMaxEventsPerPoll> events;  // NOLINT(*-member-init): epoll fills it.
  const int ready = std::max(0, epoll_wait(epoll_.get(), events.data(), kMaxEventsPerPoll, 0));
  for (const epoll_event& event : std::span(events).first(static_cast<std::size_t>(ready))) {
    const auto found = watches_.find(static_cast<int>(event.data.u64));
    if (found == watches_.end() || found->second.serial != event.data.u64 >> 32U) continue;
    const std::shared_ptr<Callback> on_ready =
        found->second.on_ready;  // The call may end the watch.
    (*on_ready)();
  }
  for (const Callback& work : posted) work();
  run_timers();
  return ready > 0 || !posted.empty();
}

void EventLoop::run_timers() {
  if (timers_.empty()) return;
  const Time now = Clock::now();
  while (!timers_.empty() && timers_.begin()->first.first <= now)
    timers_.extract(timers_.begin()).mapped()();
}

Time EventLoop::deadline() const {
  if (has_posted_.load()) return Time{};
  return timers_.empty() ? kNever : timers_.begin()->first.first;
}

}  // namespace kvferry::detail
