#include "transport/nixl/nixl_reads.hpp"

#include <algorithm>
#include <utility>

namespace kvferry::detail {
namespace {

// NIXL completion does not wake this thread, so poll. Over TCP a read also makes progress only
// while it is polled.
constexpr Duration kReadPollInterval = std::chrono::microseconds(20);
// Most orphans end by themselves within this time, because their peer has died or has only closed
// the link.
constexpr Duration kOrphanGrace = std::chrono::milliseconds(200);
constexpr Duration kOrphanPollInterval = std::chrono::milliseconds(1);
// Over TCP the running reads of a link all end together. Hold further reads back until then, or the
// network would be idle while the finished chunks are scattered.
constexpr std::uint64_t kMaxRunningHostBytes = 12U << 20U;

}  // namespace

NixlReads::NixlReads(NixlAgent::Options options) : options_(std::move(options)) { agent(); }

NixlAgent& NixlReads::agent() {
  if (agent_) return *agent_;
  NixlAgent fresh(options_);
  for (const auto& [memory, range] : memories_) fresh.register_memory(memory, range);
  return agent_.emplace(std::move(fresh));
}

void NixlReads::register_memory(Memory memory, AddressRange range) {
  const auto same = [&](const auto& known) { return known.second.address == range.address; };
  if (std::ranges::any_of(memories_, same)) return;
  agent().register_memory(memory, range);
  memories_.emplace_back(memory, range);
}

void NixlReads::set_metadata(LinkId link, std::string metadata) {
  peers_[link].metadata = std::move(metadata);
  peers_[link].metadata_loaded = false;
}

void NixlReads::remove_link(LinkId link) {
  const auto gone = peers_.extract(link);
  if (!gone || gone.mapped().name.empty()) return;
  unlinked_peers_.push_back(gone.mapped().name);
  if (std::ranges::any_of(running_, [&](const RunningRead& each) { return each.id.link == link; }))
    last_orphaned_ = Clock::now();
}

void NixlReads::start(ReadId id, Memory to_memory, AddressRange to, Memory from_memory,
                      std::uintptr_t from) {
  queued_.push_back({.id = std::move(id),
                     .to_memory = to_memory,
                     .to = to,
                     .from_memory = from_memory,
                     .from = from});
  post_queued();
}

void NixlReads::post_queued() {
  queued_.remove_if([this](const QueuedRead& queued) {
    const LinkId link = queued.id.link;
    std::uint64_t running = 0;
    for (const RunningRead& each : running_) running += each.id.link == link ? each.host_bytes : 0;
    if (running >= kMaxRunningHostBytes && peers_.contains(link)) return false;
    post(queued);
    return true;
  });
}

void NixlReads::post(const QueuedRead& queued) {
  const auto& [id, to_memory, to, from_memory, from] = queued;
  try {
    const auto found = peers_.find(id.link);
    require(found != peers_.end(), "its link was closed, or the peer has not described its memory");
    Peer& peer = found->second;
    if (!peer.metadata_loaded) peer.name = agent().add_peer(peer.metadata);
    peer.metadata_loaded = true;
    const AddressRange source{.address = from, .bytes = to.bytes};
    running_.push_back({.id = id,
                        .host_bytes = to_memory.kind == Memory::Kind::device ? 0 : to.bytes,
                        .read = agent().start(agent().prepare_read(
                            {.memory = to_memory, .list = {&to, 1}},
                            {.memory = from_memory, .list = {&source, 1}}, peer.name))});
  } catch (const Error& error) {
    failed_.push_back({.id = id, .failure = error.what()});
  }
}

bool NixlReads::has_live_reads() const {
  return std::ranges::any_of(
      running_, [this](const RunningRead& each) { return peers_.contains(each.id.link); });
}

void NixlReads::collect(std::vector<ReadResult>& ended) {
  for (ReadResult& failure : std::exchange(failed_, {})) ended.push_back(std::move(failure));
  running_.remove_if([&](const RunningRead& each) {
    try {
      if (!agent_->finished(each.read)) return false;
      ended.push_back({.id = each.id});
    } catch (const Error& error) {
      ended.push_back({.id = each.id, .failure = error.what()});
    }
    return true;
  });
  post_queued();
  if (!running_.empty() && Clock::now() >= last_orphaned_ + kOrphanGrace && !has_live_reads()) {
    for (const RunningRead& orphan : running_)
      ended.push_back({.id = orphan.id, .failure = "its link was closed"});
    running_.clear();
    agent_.reset();
    unlinked_peers_.clear();
    for (auto& [link, peer] : peers_) peer = {.metadata = std::move(peer.metadata), .name = {}};
  }
  if (!unlinked_peers_.empty()) remove_unlinked_peers();
}

// NIXL cannot report an orphan's status once the peer is removed, so wait until no orphan is left.
void NixlReads::remove_unlinked_peers() {
  if (!std::ranges::all_of(
          running_, [this](const RunningRead& each) { return peers_.contains(each.id.link); }))
    return;
  std::ranges::sort(unlinked_peers_);
  unlinked_peers_.erase(std::ranges::unique(unlinked_peers_).begin(), unlinked_peers_.end());
  for (const std::string& name : std::exchange(unlinked_peers_, {})) {
    const auto linked = [&](const auto& entry) { return entry.second.name == name; };
    if (std::ranges::none_of(peers_, linked)) agent_->remove_peer(name);
  }
}

Time NixlReads::deadline() const {
  if (!failed_.empty()) return Clock::now();
  if (running_.empty()) return kNever;
  return Clock::now() + (has_live_reads() ? kReadPollInterval : kOrphanPollInterval);
}

}  // namespace kvferry::detail
