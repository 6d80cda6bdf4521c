#include "transport/ipc/arena_sharing.hpp"

#include <fcntl.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "runtime/gpu.hpp"
#include "transport/ipc/mapping.hpp"
#include "transport/ipc/process_identity.hpp"

namespace kvferry::detail {
namespace {

/// The arenas that this process exports, by random ids. An FdServer finds their files here. So do
/// agents of this same process, because CUDA will not open a process's own IPC handles.
class ExportedArenas {
 public:
  static ExportedArenas& get() {
    static auto& arenas = *new ExportedArenas;  // Agents may outlive static destructors.
    return arenas;
  }

  std::uint64_t id_of(const std::shared_ptr<const Buffer>& arena) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(by_id_, [](const auto& entry) { return entry.second.arena.expired(); });
    const auto known = std::ranges::find_if(
        by_id_, [&](const auto& entry) { return entry.second.address == arena.get(); });
    if (known != by_id_.end()) return known->first;
    return by_id_.insert({random_token(), {.arena = arena, .address = arena.get()}}).first->first;
  }

  std::shared_ptr<const Buffer> find(std::uint64_t id) {
    const std::scoped_lock lock(mutex_);
    const auto found = by_id_.find(id);
    auto arena = found == by_id_.end() ? nullptr : found->second.arena.lock();
    require(arena != nullptr, "the source's arena is gone");
    return arena;
  }

 private:
  struct Entry {
    std::weak_ptr<const Buffer> arena;
    const Buffer* address;
  };

  std::mutex mutex_;
  std::map<std::uint64_t, Entry> by_id_;
};

UniqueFd open_arena_file(std::uint64_t id, std::uint64_t /*segment*/) {
  UniqueFd file(fcntl(ExportedArenas::get().find(id)->file().get(), F_DUPFD_CLOEXEC, 0));
  require_system(file.valid(), "pass on the arena's descriptor");
  return file;
}

MappedArena view_of(const std::shared_ptr<const Buffer>& buffer, Device reader) {
  return {.data = {buffer, buffer->data_for(reader)}, .bytes = buffer->size()};
}

MappedArena import_device_arena(const ArenaExport& exported, Device reader) {
  require(reader.is_gpu(), "only a GPU can read device memory");
  require_reachable(exported.gpu, this_host(), reader);
  const gpu::DeviceScope scope(reader.index);
  if (exported.process == this_process()) {
    const std::shared_ptr<const Buffer> local = ExportedArenas::get().find(exported.id);
    if (local->memory().gpu != reader.index) gpu::enable_peer_access(local->memory().gpu);
    return view_of(local, reader);
  }
  const gpu::Allocation mapped = gpu::import_allocation(exported.handle);
  return {
      .data = {reinterpret_cast<std::byte*>(mapped.base),
               [mapped, reader](std::byte* /*data*/) { gpu::close_import(mapped, reader.index); }},
      .bytes = mapped.bytes};
}

}  // namespace

ArenaExport ArenaExporter::export_of(const std::shared_ptr<const Buffer>& arena) {
  ArenaExport exported{.memory = arena->memory(),
                       .bytes = arena->size(),
                       .process = this_process(),
                       .id = ExportedArenas::get().id_of(arena)};
  if (exported.memory.kind == Memory::Kind::device) {
    const gpu::DeviceScope scope(exported.memory.gpu);
    exported.gpu = gpu::properties(exported.memory.gpu).uuid;
    exported.handle = gpu::export_allocation(
        {.base = reinterpret_cast<std::uintptr_t>(arena->data()), .bytes = arena->size()});
  } else {
    if (!fd_server_) fd_server_.emplace(open_arena_file);
    exported.fd_server = fd_server_->name();
  }
  return exported;
}

MappedArena import_arena(const ArenaExport& exported, Device reader) {
  if (exported.memory.kind == Memory::Kind::device) return import_device_arena(exported, reader);
  const UniqueFd file = fetch_segment_fd(exported.fd_server, exported.id, 0);
  return view_of(
      std::make_shared<Buffer>(Buffer::map(file, staging_memory(reader, false), exported.bytes)),
      reader);
}

}  // namespace kvferry::detail
