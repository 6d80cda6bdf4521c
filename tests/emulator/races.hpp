// Tells ThreadSanitizer, where the build has it, which of the emulator's threads runs and what
// orders them. Only code that it does not instrument may call these.
#pragma once

#ifdef KVFERRY_CHECK_RACES
#include <sanitizer/tsan_interface.h>
#endif

#include <cstddef>
#include <vector>

namespace kvferry::test::emulator::races {

#ifdef KVFERRY_CHECK_RACES

inline void* current() { return __tsan_get_current_fiber(); }

/// They are slow to make, so runs share them.
inline void* thread(std::size_t number) {
  static std::vector<void*> all;
  while (all.size() <= number) all.push_back(__tsan_create_fiber(0));
  return all[number];
}

/// Taking turns orders nothing.
inline void switch_to(void* thread) {
  __tsan_switch_to_fiber(thread, __tsan_switch_to_fiber_no_sync);
}

/// All that came before a `release` comes before a later `acquire` of the same token.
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
