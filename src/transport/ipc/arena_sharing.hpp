// Lets the other processes of a host map an agent's arenas.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "runtime/buffer.hpp"
#include "transport/frames.hpp"
#include "transport/ipc/fd_server.hpp"

namespace kvferry::detail {

/// What another agent needs to map an arena.
struct ArenaExport {
  Memory memory;
  std::uint64_t bytes = 0;
  std::uint64_t process = 0;  ///< The exporter's `this_process()`.
  std::uint64_t id = 0;       ///< Names the arena within that process.
  std::string fd_server{};    ///< For host memory: the name of the FdServer that has its file.
  std::string gpu{};          ///< For device memory: the GPU's UUID, and the IPC handle.
  std::string handle{};
};

auto fields(MaybeConst<ArenaExport> auto& x) {
  return std::tie(x.memory, x.bytes, x.process, x.id, x.fd_server, x.gpu, x.handle);
}

class ArenaExporter {
 public:
  /// `arena` must come from `Buffer::shareable`.
  ArenaExport export_of(const std::shared_ptr<const Buffer>& arena);

 private:
  std::optional<FdServer> fd_server_;  ///< Started on first use.
};

struct MappedArena {
  std::shared_ptr<std::byte> data;  ///< For code on the reading device. Keeps the memory mapped.
  std::uint64_t bytes = 0;
};

/// Maps an arena of this host so that `reader` can read it, or throws an error that says why not.
/// For host memory, this call blocks on the exporting process.
MappedArena import_arena(const ArenaExport& exported, Device reader);

}  // namespace kvferry::detail
