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

  /// Call within a `DeviceScope`.
  gpu::Event acquire(int device) {
    const std::scoped_lock lock(mutex_);
    DeviceEvents& events = by_device_[device];
    if (events.free.empty()) {
      if (++events.created > events.free.capacity()) events.free.reserve(2 * events.created);
      count_allocation();
      return gpu::create_event();
    }
    const gpu::Event event = events.free.back();
    events.free.pop_back();
    return event;
  }

  void release(int device, gpu::Event event) {
    const std::scoped_lock lock(mutex_);
    // Cannot throw: `acquire` reserved room for every event.
    by_device_[device].free.push_back(event);
  }

 private:
  struct DeviceEvents {
    std::vector<gpu::Event> free;
    std::size_t created = 0;
  };

  std::mutex mutex_;
  std::map<int, DeviceEvents> by_device_;
};

}  // namespace

StreamEvent::StreamEvent(Device device, Stream stream, const char* operation) {
  if (!device.is_gpu() && stream.handle == nullptr) return;
  const int index = stream.handle == nullptr ? device.index : gpu::device_of(stream);
  const gpu::DeviceScope scope(index);
  require(!gpu::capturing(stream), "a graph cannot capture ", operation);
  if (gpu::idle(stream)) return;
  event_ = {EventPool::get().acquire(index).handle, {index}};
  gpu::record(event(), stream);
}

void StreamEvent::ReturnToPool::operator()(void* event) const noexcept {
  EventPool::get().release(device, {event});
}

}  // namespace kvferry::detail
