#include "transfer/agent/lane_set.hpp"

#include <algorithm>
#include <functional>
#include <utility>

#include "runtime/gpu.hpp"
#include "transport/nixl/nixl_lane.hpp"
#include "transport/ucx/rdma_host.hpp"
#include "transport/ucx/ucx_lane.hpp"

namespace kvferry::detail {

void LaneSet::try_to_start(LaneKind kind, const std::function<std::unique_ptr<Lane>()>& start) {
  try {
    lanes_.emplace(kind, start());
  } catch (const Error& error) {
    failures_[kind] = error.what();
  }
}

LaneSet::LaneSet(const AgentOptions& options, const Address& listen,
                 const ConnectionContext& context, Arenas& arenas)
    : transport_(options.transport), arenas_(&arenas) {
  EventLoop& loop = *context.loop;
  lanes_[LaneKind::tcp] = std::make_unique<TcpLane>(context);
  if (transport_ == "tcp") {
    preferred_ = {LaneKind::tcp};
    return;
  }
  lanes_[LaneKind::shared_memory] =
      std::make_unique<SharedMemoryLane>(loop, std::bind_front(&Arenas::shared, &arenas));
  preferred_ = {LaneKind::shared_memory, LaneKind::tcp};

  const bool may_use_rdma = !listen.loopback() && host_has_rdma_card();
  const std::uint64_t arena_bytes =
      ArenaSizes::choose(Memory::Kind::pinned, options.arena_bytes).bytes;
  if (transport_ == "nixl") {
    NixlApi::load(options.nixl_library);
    try_to_start(LaneKind::nixl, [&] {
      if (may_use_rdma) require_lockable_memory(arena_bytes);
      const std::size_t cards_before = count_open_rdma_cards();
      auto lane =
          std::make_unique<NixlLane>(loop, NixlAgent::Options{.library = options.nixl_library,
                                                              .loopback_only = listen.loopback(),
                                                              .ipv6 = listen.ipv6(),
                                                              .timeout = context.timeout});
      require(!may_use_rdma || count_open_rdma_cards() > cards_before,
              "NIXL has opened none of this host's RDMA cards, and would use TCP in the clear");
      return lane;
    });
    preferred_.insert(preferred_.begin(), LaneKind::nixl);
    return;
  }

  if (!options.ucx_library.empty()) UcxApi::load(options.ucx_library);
  try_to_start(LaneKind::ucx, [&] {
    require(!listen.loopback(), "an agent on loopback stays off the RDMA fabric");
    require(may_use_rdma, "its host has no RDMA card");
    require_lockable_memory(arena_bytes);
    return std::make_unique<UcxLane>(loop, options.ucx_library, context.timeout);
  });
  if (transport_ == "ucx") {
    preferred_.insert(preferred_.begin(), LaneKind::ucx);
  } else if (may_use_rdma) {
    preferred_.insert(preferred_.end() - 1, LaneKind::ucx);
  }
}

std::vector<LaneKind> LaneSet::preferred(bool same_host) const {
  std::vector<LaneKind> kinds = preferred_;
  if (!same_host) std::erase(kinds, LaneKind::shared_memory);
  return kinds;
}

Lane& LaneSet::at(LaneKind kind) const {
  if (const auto lane = lanes_.find(kind); lane != lanes_.end()) return *lane->second;
  if (failures_.contains(kind)) fail(ErrorCode::invalid_argument, failures_.at(kind));
  require(is_known(kind), "its release does not have this lane");
  fail(ErrorCode::invalid_argument, "its transport is \"", transport_, '"');
}

void LaneSet::register_arena(LaneKind kind, Memory memory, Role role) {
  if (kind != LaneKind::ucx && kind != LaneKind::nixl) return;
  const Buffer& arena = *arenas_->in(memory);
  if (memory.kind == Memory::Kind::device) gpu::select(memory.gpu);  // For UCX.
  at(kind).register_memory(arena, role);
}

void LaneSet::remove_link(LinkId link) {
  for (const auto& [kind, lane] : lanes_) lane->remove_link(link);
}

bool LaneSet::poll() {
  bool active = false;
  for (const auto& [kind, lane] : lanes_) active |= lane->poll();
  return active;
}

Time LaneSet::prepare_to_sleep() {
  Time first = kNever;
  for (const auto& [kind, lane] : lanes_) first = std::min(first, lane->prepare_to_sleep());
  return first;
}

}  // namespace kvferry::detail
