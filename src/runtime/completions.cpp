#include "kvferry/completions.hpp"

#include <sys/eventfd.h>

#include <condition_variable>
#include <mutex>
#include <utility>

#include "runtime/handle_state.hpp"
#include "runtime/os/fork_guard.hpp"
#include "runtime/os/unique_fd.hpp"

namespace kvferry {

/// The tags of finished handles. The eventfd is readable exactly while there are tags.
struct Completions::Queue {
  void push(std::uint64_t tag) {
    const std::scoped_lock lock(mutex);
    if (tags.empty()) eventfd_write(event_fd.get(), 1);
    tags.push_back(tag);
    not_empty.notify_all();
  }

  // A forked child shares the eventfd, and reading it would steal the parent's wake-up.
  void require_own_process() const {
    detail::require(!fork_guard.forked(), "completions cannot be used after a fork");
  }

  detail::ForkGuard fork_guard;
  detail::UniqueFd event_fd{eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)};
  std::mutex mutex;
  std::condition_variable not_empty;
  std::vector<std::uint64_t> tags;
};

Completions::Completions() : queue_(std::make_shared<Queue>()) {
  detail::require_system(queue_->event_fd.valid(), "open an eventfd");
}

void Completions::add(const Handle& handle, std::uint64_t tag) const {
  queue_->require_own_process();
  handle.state_->when_done([queue = std::weak_ptr(queue_), tag] {
    if (const auto alive = queue.lock()) alive->push(tag);
  });
}

std::vector<std::uint64_t> Completions::collect(Seconds timeout) const {
  const detail::Duration limit = detail::to_duration(timeout, "timeout");
  Queue& queue = *queue_;
  queue.require_own_process();
  std::unique_lock lock(queue.mutex);
  if (limit.count() > 0) queue.not_empty.wait_for(lock, limit, [&] { return !queue.tags.empty(); });
  eventfd_t counter = 0;
  if (!queue.tags.empty()) eventfd_read(queue.event_fd.get(), &counter);
  return std::exchange(queue.tags, {});
}

int Completions::descriptor() const { return queue_->event_fd.get(); }

}  // namespace kvferry
