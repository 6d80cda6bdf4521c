#include "runtime/context_pool.hpp"

#include <algorithm>
#include <bit>
#include <iterator>
#include <utility>

namespace kvferry::detail {
namespace {

// Back-pressure: once this many contexts are waiting for the GPU, `acquire` blocks on the oldest.
constexpr std::size_t kMaxPendingContexts = 64;

}  // namespace

ExecutionContext::ExecutionContext(int device) : device_(device), stream_(gpu::create_stream()) {
  try {
    event_ = gpu::create_event();
  } catch (...) {
    gpu::destroy(stream_);
    throw;
  }
  count_allocation();
}

ExecutionContext::~ExecutionContext() {
  gpu::destroy(event_);
  gpu::destroy(stream_);
}

// An outgrown buffer is kept, because freeing it would wait for all work on the GPU, such as a
// prefill. Sizes double, so the outgrown buffers together are smaller than the current one.
std::byte* ExecutionContext::grow_to(Buffer& buffer, Memory memory, std::size_t bytes) {
  if (buffer.size() < bytes)
    outgrown_.push_back(std::exchange(buffer, Buffer(memory, std::bit_ceil(bytes))));
  return buffer.data();
}

std::byte* ExecutionContext::scratch(std::size_t bytes) {
  return grow_to(scratch_, {.kind = Memory::Kind::device, .gpu = device_}, bytes);
}

std::byte* ExecutionContext::pinned(std::size_t bytes) {
  return grow_to(pinned_, {.kind = Memory::Kind::pinned, .gpu = device_}, bytes);
}

void ContextPool::ReturnToPool::operator()(ExecutionContext* context) const noexcept {
  const std::scoped_lock lock(pool->mutex_);
  pool->free_.emplace_back(context);  // Cannot throw: `acquire` reserved room for every context.
}

ContextPool& ContextPool::shared() {
  static auto& pool = *new ContextPool;
  return pool;
}

ContextPool::PooledContext ContextPool::acquire(int device, std::size_t pinned_bytes) {
  std::unique_lock lock(mutex_);
  auto chosen = free_.end();
  auto oldest_pending = free_.end();
  std::size_t pending = 0;
  // Try the most recently used context first: a stream that has been idle is slower to start.
  for (auto it = free_.end(); it != free_.begin();) {
    const ExecutionContext& context = **--it;
    if (context.device() != device) continue;
    // Callers that need no pinned buffer leave the contexts that have one to callers that do.
    const bool fits =
        pinned_bytes == 0 ? context.pinned_.size() == 0 : context.pinned_.size() >= pinned_bytes;
    if (!fits && chosen != free_.end()) continue;
    if (gpu::reached(context.event())) {
      chosen = it;
      if (fits) break;
    } else {
      ++pending;
      oldest_pending = it;
    }
  }
  const bool must_wait = chosen == free_.end() && pending >= kMaxPendingContexts;
  if (must_wait) chosen = oldest_pending;
  if (chosen == free_.end()) {
    free_.reserve(++created_);
    lock.unlock();
    return {std::make_unique<ExecutionContext>(device).release(), {this}};
  }
  PooledContext pooled(chosen->release(), {this});
  free_.erase(chosen);
  lock.unlock();
  if (must_wait) gpu::synchronize(pooled->event());
  return pooled;
}

void ContextPool::reserve(int device, std::size_t count) {
  std::vector<PooledContext> taken;
  std::generate_n(std::back_inserter(taken), count, [&] { return acquire(device); });
}

}  // namespace kvferry::detail
