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
  run(prepare(to.memory(), targets, origins));
}

std::size_t NixlWire::list_fragments(const Span& source, const Span& destination,
                                     const Buffer& stand_in, std::uintptr_t from,
                                     const Buffer& cache) {
  const std::span sources(&Access::data(source), 1);
  const SpanData& target = *Access::data(destination);
  PointerList list(false);
  list.build(Plan::copy(sources, elect(sources, target), target), nullptr);
  const auto origin = reinterpret_cast<std::uintptr_t>(stand_in.data());
  Pieces targets;
  Pieces origins;
  for (const Fragment& fragment : list.fragments()) {
    targets.push_back({.address = fragment.to, .bytes = fragment.bytes});
    origins.push_back({.address = from + (fragment.from - origin) % (std::uint64_t{1} << 48U),
                       .bytes = fragment.bytes});
  }
  fragments_ = prepare(cache.memory(), targets, origins);
  return targets.size();
}

NixlAgent::Read NixlWire::prepare(Memory memory, const Pieces& to, const Pieces& from) {
  if (memory.kind == Memory::Kind::device) gpu::select(memory.gpu);
  return agent_.prepare_read({.memory = memory, .list = to}, {.memory = memory, .list = from},
                             peer_);
}

void NixlWire::run(const NixlAgent::Read& read) {
  agent_.start(read);
  while (!agent_.finished(read)) {
  }
}

}  // namespace kvferry::baselines
