#include "store/tier/eviction.hpp"

namespace kvferry::detail::store {

bool make_room(StateLock& lock, PageSaver& saver) {
  Page* page = lock.index().pool_lru.oldest();
  if (page == nullptr) return false;
  if (page->io_count > 0 || page->save_queue_hook.linked ||
      (page->save_before_evict && page->unsaved_parts > 0)) {
    saver.save(lock, *page);
  } else {
    lock.index().evict(*page);
    ++lock.stats().evicted_pages;
  }
  return true;
}

}  // namespace kvferry::detail::store
