#include "runtime/os/unforked_fd.hpp"

#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <set>

namespace kvferry::detail {
namespace {

/// The lock is held across a fork.
struct UnforkedDescriptors {
  static UnforkedDescriptors& get() {
    static UnforkedDescriptors& all = *[] {
      auto* made = new UnforkedDescriptors;  // Their owners may outlive static destructors.
      pthread_atfork([] { get().mutex.lock(); }, [] { get().mutex.unlock(); },
                     [] { get().enter_child(); });
      return made;
    }();
    return all;
  }

  // No owner is destroyed in the child, so the descriptors' numbers may be reused there.
  void enter_child() noexcept {
    const std::scoped_lock lock(std::adopt_lock, mutex);
    for (const int descriptor : descriptors) close(descriptor);
    descriptors.clear();
  }

  std::mutex mutex;
  std::set<int> descriptors;
};

}  // namespace

int open_unforked(const std::function<int()>& open) {
  UnforkedDescriptors& all = UnforkedDescriptors::get();
  const std::scoped_lock lock(all.mutex);
  const int descriptor = open();
  if (descriptor >= 0) all.descriptors.insert(descriptor);
  return descriptor;
}

void close_unforked(int descriptor) {
  UnforkedDescriptors& all = UnforkedDescriptors::get();
  const std::scoped_lock lock(all.mutex);
  if (all.descriptors.erase(descriptor) > 0) close(descriptor);
}

}  // namespace kvferry::detail
