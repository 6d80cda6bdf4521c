#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <thread>
#include <tuple>

#include "runtime/os/event_loop.hpp"
#include "transport/ipc/arena_sharing.hpp"
#include "transport/lane.hpp"

namespace kvferry::detail {

/// A chunk's place in the sender's arena.
struct ArenaLocation {
  std::uint64_t offset = 0;
};

auto fields(MaybeConst<ArenaLocation> auto& x) { return std::tie(x.offset); }

/// The lane within one host. The receiver maps the sender's arena, in host or GPU memory, and
/// borrows each chunk for its scatter. A mapping stays readable even if the sender dies.
class SharedMemoryLane final : public Lane {
 public:
  /// Returns the agent's arena in that memory, or throws if it cannot be shared.
  using FindArena = std::function<std::shared_ptr<const Buffer>(Memory)>;

  SharedMemoryLane(EventLoop& loop, FindArena find_arena)
      : loop_(&loop), find_arena_(std::move(find_arena)) {}

  std::string offer(LinkId link, const frame::LaneRequest& request) override;
  std::string send(LinkId link, const Payload& source, const Done& pushed) override;

  void connect(const Offered& offered, const Done& done) override;
  /// Throws: chunks of this lane are borrowed.
  void read(LinkId link, const frame::Chunk& chunk, const Payload& target,
            const Done& done) override;
  /// The chunk's bytes, for code on `reader`. The pointer keeps the arena mapped.
  [[nodiscard]] std::shared_ptr<std::byte> borrow(LinkId link, const frame::Chunk& chunk,
                                                  Device reader) const;

  void remove_link(LinkId link) override;

 private:
  /// The sender's memory, and the memory of the device that reads it.
  using MappingKey = std::pair<Memory, Memory>;

  EventLoop* loop_;
  FindArena find_arena_;
  ArenaExporter exporter_;
  std::map<Memory, std::shared_ptr<const Buffer>> dry_run_buffers_;
  std::map<LinkId, std::map<MappingKey, MappedArena>> mappings_;
  /// Mapping blocks on the sender, and pinning is slow, so each attempt has a thread.
  std::list<std::jthread> attempts_;
};

}  // namespace kvferry::detail
