#include "transfer/agent/probe_buffers.hpp"

#include <cstring>
#include <vector>

#include "runtime/gpu.hpp"

namespace kvferry::detail {
namespace {

/// Part of the wire format: byte `i` is 1 + i % 251.
std::vector<std::uint8_t> probe_pattern(std::uint64_t bytes) {
  std::vector<std::uint8_t> pattern(bytes);
  for (std::uint64_t i = 0; i < bytes; ++i) pattern[i] = static_cast<std::uint8_t>(1 + i % 251);
  return pattern;
}

Memory without_pinning(Memory memory) {
  return memory.kind == Memory::Kind::device ? memory : Memory{};
}

/// Copies between the host and `memory`. The default stream would wait for the engine's work.
void copy_now(void* to, const void* from, std::size_t bytes, Memory memory) {
  if (memory.kind != Memory::Kind::device) {
    std::memcpy(to, from, bytes);
    return;
  }
  const gpu::DeviceScope scope(memory.gpu);
  const std::unique_ptr<void, void (*)(void*)> stream(
      gpu::create_stream().handle, [](void* handle) { gpu::destroy(Stream{handle}); });
  gpu::copy_async(to, from, bytes, Stream{stream.get()});
  gpu::synchronize(Stream{stream.get()});
}

}  // namespace

Payload ProbeBuffers::source(Memory memory, std::uint64_t bytes) {
  require(bytes > 0 && bytes <= kTimedProbeBytes, "a probe has ", bytes, " B");
  memory = without_pinning(memory);
  if (!sources_.contains(memory)) {
    Buffer filled(memory, kTimedProbeBytes);
    copy_now(filled.data(), probe_pattern(filled.size()).data(), filled.size(), memory);
    sources_[memory] = std::move(filled);
  }
  return {.buffer = &sources_.at(memory), .bytes = bytes};
}

std::shared_ptr<const Payload> ProbeBuffers::target(Memory memory, std::uint64_t bytes) {
  constexpr std::uint64_t kTimedOffset = kCheckedTargets * kCheckedProbeBytes;
  memory = without_pinning(memory);
  if (!targets_.contains(memory))
    targets_[memory] = Buffer(memory, kTimedOffset + kTimedProbeBytes);
  Payload payload{.buffer = &targets_.at(memory), .offset = kTimedOffset, .bytes = bytes};
  if (bytes != kCheckedProbeBytes) return std::make_shared<Payload>(payload);

  if (taken_->all()) return nullptr;
  std::size_t slot = 0;
  while (taken_->test(slot)) ++slot;
  payload.offset = slot * kCheckedProbeBytes;
  copy_now(payload.data(), std::vector<std::uint8_t>(bytes).data(), bytes, memory);
  taken_->set(slot);
  return {new Payload(payload), [taken = taken_, slot](const Payload* freed) {
            taken->reset(slot);
            delete freed;
          }};
}

bool ProbeBuffers::arrived(const Payload& target) {
  if (target.bytes != kCheckedProbeBytes) return true;
  std::vector<std::uint8_t> found(target.bytes);
  copy_now(found.data(), target.data(), found.size(), target.buffer->memory());
  return found == probe_pattern(found.size());
}

}  // namespace kvferry::detail
