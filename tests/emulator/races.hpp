// Tells ThreadSanitizer, in builds that have it, which emulated thread is running and what orders
// the threads. Only uninstrumented code may call these functions.
#pragma once

#ifdef KVFERRY_CHECK_RACES
#include <sanitizer/tsan_interface.h>
#endif

#include <cstddef>
#include <vector>

namespace kvferry::test::emulator::races {

#ifdef KVFERRY_CHECK_RACES

inline void* current() { return __tsan_get_current_fiber(); }

/// ThreadSanitizer's fibers are slow to create, so all runs share them.
inline void* thread(std::size_t number) {
  static std::vector<void*> all;
  while (all.size() <= number) all.push_back(__tsan_create_fiber(0));
  return all[number];
}

/// A switch creates no happens-before edge.
inline void switch_to(void* thread) {
  __tsan_switch_to_fiber(thread, __tsan_switch_to_fiber_no_sync);
}

/// Everything before a `release` happens before a later `acquire` of the same token.
inline void release(void* token) { __tsan_release(token); }
inline void acquire(void* token) { __tsan_acquire(token); }

#else

inline void* current() { return nullptr; }
inline void* thread(std::size_t /*number*/) { return nullptr; }
inline void switch_to(void* /*thread*/) {}
inline void release(void* /*token*/) {}
inline void acquire(void* /*token*/) {}

#endif

}  // namespace kvferry::test::emulator::races
