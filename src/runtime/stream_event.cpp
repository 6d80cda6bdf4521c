#include "runtime/stream_event.hpp"

#include <cstddef>
#include <map>
#include <mutex>
#include <vector>

#include "runtime/buffer.hpp"
#include "runtime/require.hpp"

namespace kvferry::detail {
namespace {

class EventPool {
 public:
  static EventPool& get() {
    static auto& pool = *new EventPool;  // CUDA may be gone before static destructors run.
    return pool;
  }

  /// Call within the device's scope.
  gpu::Event take(int device) {
    const std::scoped_lock lock(mutex_);
    Shelf& shelf = shelves_[device];
    if (shelf.free.empty()) {
      if (++shelf.made > shelf.free.capacity()) shelf.free.reserve(2 * shelf.made);
      count_allocation();
      return gpu::create_event();
    }
    const gpu::Event event = shelf.free.back();
    shelf.free.pop_back();
    return event;
  }

  void give_back(int device, gpu::Event event) {
    const std::scoped_lock lock(mutex_);
    shelves_[device].free.push_back(event);  // Cannot throw: there is room for all that were made.
  }

 private:
  struct Shelf {
    std::vector<gpu::Event> free;
    std::size_t made = 0;
  };

  std::mutex mutex_;
  std::map<int, Shelf> shelves_;
};

}  // namespace

StreamEvent::StreamEvent(Device device, Stream stream, const char* work) {
  if (!device.is_gpu() && stream.handle == nullptr) return;
  const int index = stream.handle == nullptr ? device.index : gpu::device_of(stream);
  const gpu::DeviceScope scope(index);
  require(!gpu::capturing(stream), "a graph cannot capture ", work);
  if (gpu::idle(stream)) return;
  event_ = {EventPool::get().take(index).handle, {index}};
  gpu::record(event(), stream);
}

void StreamEvent::GiveBack::operator()(void* event) const noexcept {
  EventPool::get().give_back(device, {event});
}

}  // namespace kvferry::detail
