#include "baselines/nixl_wire.hpp"

#include <algorithm>

#include "layout/election.hpp"
#include "runtime/gpu.hpp"

namespace kvferry::baselines {

NixlWire::NixlWire(const std::string& library, bool serves)
    : agent_({.library = library, .serves = serves}) {}

void NixlWire::expose(const Buffer& buffer) {
  agent_.register_memory(
      buffer.memory(),
      {.address = reinterpret_cast<std::uintptr_t>(buffer.data()), .bytes = buffer.size()});
}

void NixlWire::read_contiguous(const Buffer& to, std::uintptr_t from, std::uint64_t bytes,
                               std::uint64_t chunk_bytes) {
  Pieces targets;
  Pieces origins;
  for (std::uint64_t offset = 0; offset < bytes; offset += chunk_bytes) {
    const std::uint64_t size = std::min(chunk_bytes, bytes - offset);
    targets.push_back(
        {.address = reinterpret_cast<std::uintptr_t>(to.data()) + offset, .bytes = size});
    origins.push_back({.address = from + offset, .bytes = size});
  }
  read(to.memory(), targets, origins);
}

std::size_t NixlWire::list_fragments(const Span& source, const Span& destination,
                                     const Buffer& stand_in, std::uintptr_t from) {
  const std::span sources(&Access::data(source), 1);
  const SpanData& target = *Access::data(destination);
  PointerList list(false);
  list.build(Plan::copy(sources, elect(sources, target), target), nullptr);
  const auto origin = reinterpret_cast<std::uintptr_t>(stand_in.data());
  to_.clear();
  from_.clear();
  for (const Fragment& fragment : list.fragments()) {
    to_.push_back({.address = fragment.to, .bytes = fragment.bytes});
    from_.push_back({.address = from + (fragment.from - origin) % (std::uint64_t{1} << 48U),
                     .bytes = fragment.bytes});
  }
  return to_.size();
}

void NixlWire::read_fragments(const Buffer& cache) { read(cache.memory(), to_, from_); }

void NixlWire::read(Memory memory, const Pieces& to, const Pieces& from) {
  if (memory.kind == Memory::Kind::device) gpu::select(memory.gpu);
  const NixlAgent::Read request =
      agent_.start_read({.memory = memory, .list = to}, {.memory = memory, .list = from}, peer_);
  while (!agent_.finished(request)) {
  }
}

}  // namespace kvferry::baselines
