#include "transfer/agent/probe_buffers.hpp"

#include "runtime/gpu.hpp"

namespace kvferry::detail {
namespace {

// New host memory is zero. New device memory may hold what this process had there before.
Buffer make_zeros(Memory memory) {
  Buffer on_host(Memory{}, ProbeBuffers::kMaxBytes);
  if (memory.kind != Memory::Kind::device) return on_host;
  Buffer on_device(memory, ProbeBuffers::kMaxBytes);
  const gpu::DeviceScope scope(memory.gpu);
  const std::unique_ptr<void, void (*)(void*)> stream(
      gpu::create_stream().handle, [](void* handle) { gpu::destroy(Stream{handle}); });
  gpu::copy_async(on_device.data(), on_host.data(), on_host.size(), Stream{stream.get()});
  gpu::synchronize(Stream{stream.get()});
  return on_device;
}

}  // namespace

Payload ProbeBuffers::payload(Memory memory, std::uint64_t bytes) {
  require(bytes > 0 && bytes <= kMaxBytes, "a probe has ", bytes, " B");
  if (memory.kind != Memory::Kind::device) memory = {};
  if (!buffers_.contains(memory)) buffers_[memory] = make_zeros(memory);
  return {.buffer = &buffers_.at(memory), .bytes = bytes};
}

}  // namespace kvferry::detail
