#include "store/tier/page_saver.hpp"

#include <algorithm>
#include <chrono>

#include "runtime/os/thread.hpp"

namespace kvferry::detail::store {

PageSaver::~PageSaver() {
  if (!thread_.joinable()) return;
  {
    StateLock lock(*state_);
    stopping_ = true;
    lock.notify_all();
  }
  thread_.join();
}

void PageSaver::start() {
  thread_ = start_thread("kvferry-disk", [this] { run(); });
}

void PageSaver::run() {
  StateLock lock(*state_);
  while (true) {
    if (Page* page = lock.index().save_queue.oldest()) {
      save(lock, *page);
    } else if (records_->has_dropped(lock)) {
      records_->erase_dropped(lock);
    } else if (stopping_) {
      return;
    } else {
      lock.wait();
    }
  }
}

void PageSaver::save(StateLock& lock, Page& page) {
  if (page.io_count > 0) {
    lock.wait();
    return;
  }
  lock.index().save_queue.remove(page);
  page.save_before_evict = false;
  ++page.io_count;
  in_progress_.push_back(&page);
  // These pointers survive unlocking: during a page's I/O, a part without writers stays as it is.
  std::vector<Part*> parts;
  for (Part& part : page.parts) {
    if (part.record_id == 0 && part.writers == 0) parts.push_back(&part);
  }
  for (Part* part : parts) {
    if (!records_->write(lock, page, *part, {pool_->at(*part->slot), part->shape->bytes})) break;
  }
  std::erase(in_progress_, &page);
  --page.io_count;
  lock.index().refresh_page(page);
  lock.notify_all();
}

std::uint64_t PageSaver::flush(StateLock& lock, std::uint64_t pages) {
  const Time deadline = Clock::now() + std::chrono::milliseconds(50);
  // The count only falls, so that a steady stream of puts cannot keep a flush going for ever.
  auto& queue = lock.index().save_queue;
  while ((pages = std::min<std::uint64_t>(pages, queue.size())) > 0) {
    if (Clock::now() > deadline) return pages;
    if (queue.oldest()->io_count == 0) --pages;
    save(lock, *queue.oldest());
  }
  for (const Page* page : std::vector(in_progress_)) {
    lock.wait_until([&] { return std::ranges::count(in_progress_, page) == 0; });
  }
  records_->erase_dropped(lock);
  return 0;
}

}  // namespace kvferry::detail::store
