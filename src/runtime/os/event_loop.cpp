#include "runtime/os/event_loop.hpp"

#include <sys/epoll.h>

#include <array>
#include <span>

namespace kvferry::detail {
namespace {

constexpr int kMaxEventsPerPoll = 64;

void control(int epoll, int operation, int descriptor, EventLoop::Interest interest) {
  const bool output = interest == EventLoop::Interest::input_and_output;
  epoll_event event{.events = output ? EPOLLIN | EPOLLOUT : EPOLLIN, .data = {.fd = descriptor}};
  require_system(epoll_ctl(epoll, operation, descriptor, &event) == 0, "watch a descriptor");
}

}  // namespace

EventLoop::EventLoop(Doorbell& doorbell)
    : doorbell_(&doorbell), epoll_(epoll_create1(EPOLL_CLOEXEC)) {
  require_system(epoll_.valid(), "open an epoll descriptor");
}

EventLoop::Subscription EventLoop::watch(int descriptor, Callback on_ready) {
  control(epoll_.get(), EPOLL_CTL_ADD, descriptor, Interest::input);
  watches_[descriptor] = std::make_shared<Callback>(std::move(on_ready));
  return {this, [this, descriptor](void* /*loop*/) {
            epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, descriptor, nullptr);
            watches_.erase(descriptor);
          }};
}

void EventLoop::set_interest(int descriptor, Interest interest) {
  control(epoll_.get(), EPOLL_CTL_MOD, descriptor, interest);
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
  // If a callback reuses the number of a descriptor that was ready, the new watch gets a spurious
  // call, which is harmless for a descriptor that does not block.
  for (const epoll_event& event : std::span(events).first(static_cast<std::size_t>(ready))) {
    const auto found = watches_.find(event.data.fd);
    if (found == watches_.end()) continue;
    const std::shared_ptr<Callback> on_ready = found->second;  // The call may end the watch.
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
