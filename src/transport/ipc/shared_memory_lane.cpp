#include "transport/ipc/shared_memory_lane.hpp"

#include <utility>

#include "runtime/gpu.hpp"
#include "runtime/os/thread.hpp"

namespace kvferry::detail {
namespace {

// CUDA shares smaller allocations only together with their neighbours.
constexpr std::size_t kDryRunBytes = 2U << 20U;
// A misaligned access would end a GPU's context.
constexpr std::uint64_t kChunkAlignment = 64;

}  // namespace

std::string SharedMemoryLane::offer(LinkId /*link*/, const frame::LaneRequest& request) {
  if (!request.dry_run) return to_wire(exporter_.export_of(find_arena_(request.memory)));
  std::shared_ptr<const Buffer>& buffer = dry_run_buffers_[request.memory];
  if (!buffer) buffer = std::make_shared<Buffer>(Buffer::shareable(request.memory, kDryRunBytes));
  return to_wire(exporter_.export_of(buffer));
}

std::string SharedMemoryLane::send(LinkId /*link*/, const Payload& source, const Done& /*pushed*/) {
  return to_wire(ArenaLocation{source.offset});
}

void SharedMemoryLane::connect(const Offered& offered, const Done& done) {
  const Route route = offered.route;
  const auto exported = from_wire<ArenaExport>(offered.details);
  mappings_.try_emplace(route.link);
  std::list<std::jthread> attempt(1);
  const auto own = attempt.begin();
  *own = start_thread("kvferry-map", [this, own, route, exported, dry_run = offered.dry_run, done] {
    const gpu::RelaxedCaptureScope scope;
    MappedArena mapped;
    std::string failure;
    try {
      mapped = import_arena(exported, route.destination);
      if (dry_run) mapped = {};
    } catch (const std::exception& error) {
      failure = error.what();
    }
    const MappingKey key(exported.memory, Memory::of(route.destination));
    loop_->post([this, own, link = route.link, key, mapped = std::move(mapped), failure, done] {
      attempts_.erase(own);
      const auto mappings = mappings_.find(link);
      if (mapped.data && mappings != mappings_.end()) mappings->second[key] = mapped;
      done(failure);
    });
  });
  attempts_.splice(attempts_.end(), attempt);
}

void SharedMemoryLane::read(LinkId /*link*/, const frame::Chunk& /*chunk*/,
                            const Payload& /*target*/, const Done& /*done*/) {
  fail(ErrorCode::invalid_argument, "a chunk in shared memory is not read");
}

std::shared_ptr<std::byte> SharedMemoryLane::borrow(LinkId link, const frame::Chunk& chunk,
                                                    Device reader) const {
  const MappingKey key(chunk.memory, Memory::of(reader));
  require(mappings_.contains(link) && mappings_.at(link).contains(key),
          "a chunk lies in memory that is not mapped");
  const MappedArena& arena = mappings_.at(link).at(key);
  const std::uint64_t offset = from_wire<ArenaLocation>(chunk.location).offset;
  require(
      offset <= arena.bytes && chunk.bytes <= arena.bytes - offset && offset % kChunkAlignment == 0,
      "a chunk lies outside its arena");
  return {arena.data, arena.data.get() + offset};
}

void SharedMemoryLane::remove_link(LinkId link) { mappings_.erase(link); }

}  // namespace kvferry::detail
