#include "support/network.hpp"

#include <algorithm>
#include <cstring>
#include <iterator>

#include "copy/cpu/run_packed.hpp"
#include "copy/cpu/run_plan.hpp"
#include "copy/cpu/sum_cells.hpp"
#include "transfer/protocol/map_helpers.hpp"

namespace kvferry::test {
namespace {

namespace action = detail::action;
namespace event = detail::event;

Error lost_chunk() { return {ErrorCode::peer_lost, "a chunk was lost"}; }

/// Does what an Executor does, and returns the size of a chunk that it has packed.
std::uint64_t run_kernel(const action::RunPlan& run, std::byte* linear) {
  if (run.packed) {
    const detail::cpu::PackedChunk packed{
        .chunk = run.chunk, .buffer = linear, .layout = *run.packed};
    if (run.operation.role == detail::Role::receiver) {
      detail::cpu::unpack_chunk(*run.plan, packed, run.chunk);
      return 0;
    }
    std::uint32_t spilled = 0;
    detail::cpu::pack_chunk(*run.plan, packed, run.chunk, spilled);
    if (spilled <= run.packed->spill_slots) return run.packed->spill_at(spilled);
  }
  detail::cpu::run_plan(*run.plan, run.chunk, linear);
  return 0;
}

}  // namespace

Network::Node::Node(detail::ProtocolOptions chosen)
    : options(chosen),
      protocol(options),
      arena(protocol->credits().sizes(detail::Memory::Kind::host).bytes) {}

detail::ProtocolOptions Network::options() {
  return {.arena_bytes = detail::ArenaSizes::kMinArenaBytes, .timeout = kTimeout};
}

Network::Network(std::size_t nodes, std::uint64_t seed) : random_(seed) {
  while (nodes_.size() < nodes) add(options());
}

std::size_t Network::add(const detail::ProtocolOptions& chosen) {
  nodes_.emplace_back(chosen);
  return nodes_.size() - 1;
}

Transfer& Network::open(std::size_t node) {
  return transfers_.emplace_back(Transfer{.node = node, .id = transfers_.size() + 1});
}

Transfer& Network::send(std::size_t node, const std::string& key, const Span& span,
                        detail::Duration ttl, bool ready, detail::Duration max_ttl) {
  Transfer& transfer = open(node);
  const detail::SpanPtr& data = detail::Access::data(span);
  dispatch(node, event::Send{.id = transfer.id,
                             .key = key,
                             .span = data,
                             .exported = exporter_.export_of(data->cache),
                             .ttl = ttl,
                             .ready = ready,
                             .max_ttl = max_ttl});
  return transfer;
}

Transfer& Network::receive(std::size_t node, const std::string& key, const Span& span,
                           const std::vector<std::size_t>& sources, int receivers, bool ready) {
  Transfer& transfer = open(node);
  std::vector<std::string> addresses(sources.size());
  std::ranges::transform(sources, addresses.begin(), address);
  dispatch(node, event::Receive{.id = transfer.id,
                                .key = key,
                                .span = detail::Access::data(span),
                                .sources = std::move(addresses),
                                .receivers = receivers,
                                .ready = ready});
  return transfer;
}

void Network::decline(std::size_t node, const std::string& key, std::size_t source, int receivers) {
  dispatch(node, event::Decline{.key = key, .sources = {address(source)}, .receivers = receivers});
}

void Network::renew(std::size_t node, const std::string& key, std::size_t source) {
  dispatch(node, event::Renew{.key = key, .sources = {address(source)}});
}

void Network::recall(std::size_t node, const std::string& key) {
  dispatch(node, event::Recall{key});
}

void Network::cancel(const Transfer& transfer) {
  dispatch(transfer.node, event::Cancel{.id = transfer.id});
}

void Network::make_ready(const Transfer& transfer) {
  dispatch(transfer.node, event::StreamReached{transfer.id});
  make_ready(transfer, detail::Readiness::whole());
}

void Network::make_ready(const Transfer& sent, detail::Readiness more, std::string meta) {
  dispatch(sent.node,
           event::Ready{.id = sent.id, .more = std::move(more), .meta = std::move(meta)});
}

void Network::crash(std::size_t node, bool noticed) {
  for (SentChunk& sent : sent_chunks_) sent.ended |= sent.sender == node;
  for (const LinkEnd& end : detail::keys_of(peers_)) {
    if (end.first != node) continue;
    if (noticed) close_end(end);
    peers_.erase(end);
  }
  std::erase_if(steps_, [&](const Step& step) { return step.node == node; });
  Node& own = nodes_.at(node);
  own.up = false;
  own.protocol.emplace(own.options);
  own.busy.clear();
  for (Transfer& transfer : transfers_) {
    if (transfer.node != node || transfer.done) continue;
    perform(node, action::Finish{.id = transfer.id,
                                 .stats = {},
                                 .error = Error(ErrorCode::system, "its process has ended")});
  }
}

void Network::restart(std::size_t node) { nodes_.at(node).up = true; }

void Network::clear_faults() {
  for (Node& node : nodes_) node.up = true;
  failing_.clear();
}

void Network::close(std::size_t node) { dispatch(node, event::Close{}); }

void Network::cut(std::size_t node) {
  for (const auto& [end, peer] : peers_) {
    if (end.first == node || peer.first == node) {
      deliver_in_order(end, event::LinkLost{.link = end.second, .cause = detail::peer_gone("cut")});
    }
  }
}

bool Network::step() {
  const std::size_t start = steps_.empty() ? 0 : random_.below(steps_.size());
  for (std::size_t i = 0; i < steps_.size(); ++i) {
    auto chosen = steps_.begin() + static_cast<std::ptrdiff_t>((start + i) % steps_.size());
    if (chosen->kind == Kind::message) {
      chosen = std::ranges::find_if(steps_, [&](const Step& other) {
        return other.kind == Kind::message && other.node == chosen->node &&
               other.link == chosen->link;
      });
    }
    if (frozen_.contains(chosen->node) || (held_ && held_(*chosen))) continue;
    const std::function<void()> run = std::move(chosen->run);
    steps_.erase(chosen);
    run();
    return true;
  }
  return false;
}

void Network::settle() {
  while (step()) {
  }
}

void Network::advance(detail::Duration duration) {
  const detail::Time end = now_ + duration;
  while (true) {
    settle();
    const auto due = [&](std::size_t node) {
      return frozen_.contains(node) ? detail::kNever : protocol(node).deadline();
    };
    std::size_t first = 0;
    for (std::size_t node = 1; node < nodes_.size(); ++node) {
      if (due(node) < due(first)) first = node;
    }
    now_ = std::clamp(due(first), now_, end);
    if (due(first) > end) return;
    dispatch(first, event::Tick{});
  }
}

void Network::delay(detail::Duration duration) {
  auto before = std::exchange(held_, [](const Step&) { return true; });
  advance(duration);
  held_ = std::move(before);
}

void Network::hold(Kind kind) {
  hold([kind](const Step& step) { return step.kind == kind; });
}

void Network::release() {
  held_ = nullptr;
  frozen_.clear();
  settle();
}

std::size_t Network::pending(Kind kind) const {
  return static_cast<std::size_t>(std::ranges::count(steps_, kind, &Step::kind));
}

std::string Network::leftovers() const {
  std::string found;
  for (const Transfer& transfer : transfers_) {
    if (!transfer.done) found += detail::concat("transfer ", transfer.id, " is open; ");
  }
  for (std::size_t node = 0; node < nodes_.size(); ++node) {
    if (!protocol(node).idle()) found += address(node) + " is busy; ";
    if (protocol(node).credits().in_use() > 0) found += address(node) + " holds regions; ";
  }
  return found;
}

void Network::dispatch(std::size_t node, detail::ProtocolEvent event) {
  std::vector<detail::ProtocolAction>& actions =
      nodes_.at(node).protocol->on(std::move(event), now_);
  for (const detail::ProtocolAction& action : actions) {
    std::visit([&](const auto& body) { perform(node, body); }, action);
  }
  actions.clear();
  std::uint64_t busy = 0;
  for (const auto& [start, stop] : nodes_[node].busy) busy += stop - start;
  check_rule(busy <= protocol(node).credits().in_use(), 4, "a region is free during its operation");
}

void Network::add_step(Kind kind, LinkEnd end, std::function<void()> run) {
  steps_.push_back({.kind = kind, .node = end.first, .link = end.second, .run = std::move(run)});
}

/// Delivers an event about a link, in order with the link's messages.
void Network::deliver_in_order(LinkEnd end, detail::ProtocolEvent event) {
  add_step(Kind::message, end, [this, end, event = std::move(event)] {
    if (!peers_.contains(end)) return;
    if (std::holds_alternative<event::LinkLost>(event)) close_end(end);
    dispatch(end.first, event);
  });
}

void Network::close_end(LinkEnd end) {
  const auto closed = peers_.extract(end);
  if (!closed) return;
  deliver_in_order(closed.mapped(), event::LinkLost{.link = closed.mapped().second,
                                                    .cause = detail::peer_gone("closed")});
  for (SentChunk& sent : sent_chunks_) {
    if (LinkEnd(sent.sender, sent.chunk.link) == end) end_chunk_send(sent, lost_chunk());
  }
}

void Network::end_chunk_send(SentChunk& sent, const std::optional<Error>& error) {
  if (std::exchange(sent.ended, true)) return;
  add_step(Kind::sent, {sent.sender, 0}, [this, &sent, error] {
    nodes_[sent.sender].busy.erase(sent.chunk.region.offset);
    // The sender may put anything in the region now.
    std::memset(&nodes_[sent.sender].arena[sent.chunk.region.offset], 0x5A,
                sent.chunk.region.bytes);
    dispatch(sent.sender, event::OperationEnded{.operation = sent.chunk.operation, .error = error});
  });
}

std::byte* Network::occupy(std::size_t node, const detail::ArenaRegion& region) {
  Node& own = nodes_[node];
  const std::uint64_t end = region.offset + region.bytes;
  check_rule(end <= own.arena.size(), 1, "a region lies outside its arena");
  for (const auto& [start, stop] : own.busy) {
    check_rule(stop <= region.offset || end <= start, 4, "a region is in two operations at once");
  }
  own.busy[region.offset] = end;
  return own.arena.data() + region.offset;
}

void Network::perform(std::size_t node, const action::Connect& connect) {
  const LinkEnd near(node, connect.link);
  const LinkEnd far(std::stoul(connect.address.substr(std::strlen("node"))), ++last_inbound_);
  peers_[near] = far;
  if (!is_up(far.first)) {
    deliver_in_order(near,
                     event::LinkLost{.link = near.second, .cause = detail::peer_gone("refused")});
    return;
  }
  peers_[far] = near;
  deliver_in_order(far, event::LinkAccepted{.link = far.second, .peer = address(node)});
}

void Network::perform(std::size_t node, const action::Disconnect& disconnect) {
  close_end({node, disconnect.link});
}

void Network::perform(std::size_t node, const action::SendMessage& send) {
  const LinkEnd* peer = detail::find_in(peers_, {node, send.link});
  if (peer == nullptr) return;
  std::string bytes;
  detail::encode(send.message, bytes);
  if (tamper_) tamper_(bytes);
  add_step(Kind::message, *peer, [this, end = *peer, bytes = std::move(bytes)] {
    if (!peers_.contains(end)) return;
    dispatch(end.first, event::MessageArrived{.link = end.second, .bytes = bytes});
  });
}

void Network::perform(std::size_t node, const action::MapCache& request) {
  add_step(Kind::map, {node, request.link}, [this, node, request] {
    event::MapEnded result;
    result.link = request.link;
    result.cache = request.cache;
    result.reader = request.reader;
    try {
      if (failing_.erase(Kind::map) > 0) detail::fail(ErrorCode::system, "the mapping failed");
      result.mapping = import_cache(*request.described, *request.exported, request.reader);
    } catch (const Error& error) {
      result.error = error;
    }
    dispatch(node, std::move(result));
  });
}

void Network::perform(std::size_t node, const action::OpenLane& open) {
  add_step(Kind::lane, {node, open.route.link}, [this, node, open] {
    dispatch(node, event::LaneOpened{.route = open.route, .choice = lane_});
  });
}

// A borrowed chunk is read from the sender's arena, whatever the sender has put there by then.
void Network::perform(std::size_t node, const action::RunPlan& run) {
  std::byte* linear = run.region ? occupy(node, *run.region) : nullptr;
  auto* lent = static_cast<SentChunk*>(run.borrowed);
  if (lent != nullptr) {
    lent->borrowed = true;
    linear = &nodes_[lent->sender].arena[lent->chunk.region.offset];
  }
  check_rule(!run.region || run.chunk.size() <= run.region->bytes, 1,
             "a chunk overflows its region");
  const Kind kind = run.operation.role == detail::Role::sender ? Kind::gather : Kind::write;
  add_step(kind, {node, 0}, [this, kind, node, run, linear, lent] {
    std::optional<Error> error;
    if (failing_.erase(kind) > 0) error.emplace(ErrorCode::system, "the kernel failed");
    const std::uint64_t packed_size = error ? 0 : run_kernel(run, linear);
    if (lent != nullptr) lent->borrowed = false;
    if (run.region) nodes_[node].busy.erase(run.region->offset);
    dispatch(node, event::OperationEnded{
                       .operation = run.operation, .error = error, .packed_size = packed_size});
  });
}

void Network::perform(std::size_t node, const action::ComputeChecksum& sum) {
  add_step(Kind::sum, {node, 0}, [this, node, sum] {
    dispatch(node, event::OperationEnded{
                       .operation = sum.operation,
                       .error = {},
                       .checksum = detail::cpu::sum_cells(*sum.plan, sum.plan->whole())});
  });
}

void Network::perform(std::size_t /*node*/, const action::ReportLoss& loss) {
  losses_.push_back(loss);
}

void Network::perform(std::size_t node, const action::SendChunk& send) {
  occupy(node, send.region);
  SentChunk& sent = sent_chunks_.emplace_back(SentChunk{.sender = node, .chunk = send});
  const LinkEnd* peer = detail::find_in(peers_, {node, send.link});
  if (peer == nullptr) {
    end_chunk_send(sent, lost_chunk());
    return;
  }
  add_step(Kind::announce, *peer, [this, end = *peer, &sent] {
    if (!peers_.contains(end)) return;
    dispatch(end.first, event::ChunkAnnounced{.link = end.second,
                                              .lane = sent.chunk.lane,
                                              .tag = sent.chunk.tag,
                                              .bytes = sent.chunk.region.bytes,
                                              .announcement = &sent});
  });
}

// A read writes its region even if it fails.
void Network::perform(std::size_t node, const action::ReadChunk& read) {
  std::byte* target = occupy(node, read.region);
  add_step(Kind::read, {node, 0}, [this, node, read, target] {
    SentChunk& sent = *static_cast<SentChunk*>(read.announcement);
    std::memcpy(target, &nodes_[sent.sender].arena[sent.chunk.region.offset],
                sent.chunk.region.bytes);
    if (std::exchange(damaging_, false)) target[random_.below(read.region.bytes)] ^= std::byte{4};
    const auto error = sent.ended ? std::optional(lost_chunk()) : std::nullopt;
    end_chunk_send(sent, {});
    nodes_[node].busy.erase(read.region.offset);
    dispatch(node, event::OperationEnded{.operation = read.operation, .error = error});
  });
}

void Network::perform(std::size_t /*node*/, const action::ReleaseChunk& release) {
  auto& sent = *static_cast<SentChunk*>(release.announcement);
  check_rule(!sent.borrowed, 4, "a chunk is released during its scatter");
  end_chunk_send(sent, {});
}

void Network::perform(std::size_t node, const action::Finish& finish) {
  Transfer& transfer = transfers_.at(finish.id - 1);
  check_rule(transfer.node == node && !transfer.done, 2, "a transfer finishes twice");
  transfer.done = true;
  transfer.stats = finish.stats;
  transfer.error = finish.error;
  transfer.meta = finish.meta;
  if (transfer.on_finish) transfer.on_finish();
}

}  // namespace kvferry::test
