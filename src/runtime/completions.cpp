#include "kvferry/completions.hpp"

#include <sys/eventfd.h>

#include <condition_variable>
#include <mutex>
#include <utility>

#include "runtime/handle_state.hpp"
#include "runtime/os/fork_guard.hpp"
#include "runtime/os/unique_fd.hpp"

namespace kvferry {

struct Completions::Queue {
  void push(std::uint64_t tag) {
    const std::scoped_lock lock(mutex);
    if (tags.empty()) eventfd_write(bell.get(), 1);
    tags.push_back(tag);
    filled.notify_all();
  }

  // A child would empty its parent's descriptor.
  void require_own_process() const {
    detail::require(!fork_guard.forked(), "completions cannot be used after a fork");
  }

  detail::ForkGuard fork_guard;
  detail::UniqueFd bell{eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)};
  std::mutex mutex;
  std::condition_variable filled;
  std::vector<std::uint64_t> tags;
};

Completions::Completions() : queue_(std::make_shared<Queue>()) {
  detail::require_system(queue_->bell.valid(), "open an eventfd");
}

void Completions::add(const Handle& handle, std::uint64_t tag) const {
  queue_->require_own_process();
  handle.state_->when_done([queue = std::weak_ptr(queue_), tag] {
    if (const auto alive = queue.lock()) alive->push(tag);
  });
}

std::vector<std::uint64_t> Completions::collect(Seconds timeout) const {
  const detail::Duration patience = detail::to_duration(timeout, "timeout");
  Queue& queue = *queue_;
  queue.require_own_process();
  std::unique_lock lock(queue.mutex);
  if (patience.count() > 0)
    queue.filled.wait_for(lock, patience, [&] { return !queue.tags.empty(); });
  eventfd_t rings = 0;
  if (!queue.tags.empty()) eventfd_read(queue.bell.get(), &rings);
  return std::exchange(queue.tags, {});
}

int Completions::descriptor() const { return queue_->bell.get(); }

}  // namespace kvferry
