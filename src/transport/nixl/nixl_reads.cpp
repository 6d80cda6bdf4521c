#include "transport/nixl/nixl_reads.hpp"

#include <algorithm>
#include <utility>

namespace kvferry::detail {
namespace {

// NIXL rings no bell, and over TCP a read goes on only while it is polled.
constexpr Duration kNap = std::chrono::microseconds(20);
// Most orphans end by themselves within this time: their peer has died, or only hung up.
constexpr Duration kOrphanGrace = std::chrono::milliseconds(200);
constexpr Duration kOrphanNap = std::chrono::milliseconds(1);
// Over TCP the running reads of a link all end together. Others must be waiting by then, or the
// wire idles while those are scattered.
constexpr std::uint64_t kMostRunningHostBytes = 12U << 20U;

}  // namespace

NixlReads::NixlReads(NixlAgent::Options options) : options_(std::move(options)) { agent(); }

NixlAgent& NixlReads::agent() {
  if (agent_) return *agent_;
  NixlAgent fresh(options_);
  for (const auto& [memory, piece] : memories_) fresh.register_memory(memory, piece);
  return agent_.emplace(std::move(fresh));
}

void NixlReads::register_memory(Memory memory, Piece piece) {
  agent().register_memory(memory, piece);
  memories_.emplace_back(memory, piece);
}

void NixlReads::learn(LinkId link, std::string metadata) {
  peers_[link].metadata = std::move(metadata);
  peers_[link].current = false;
}

void NixlReads::forget(LinkId link) {
  const auto gone = peers_.extract(link);
  if (!gone || gone.mapped().name.empty()) return;
  unused_.push_back(gone.mapped().name);
  if (std::ranges::any_of(reads_, [&](const Running& each) { return each.request.link == link; }))
    last_orphaned_ = Clock::now();
}

void NixlReads::start(Request request, Memory to_memory, Piece to, Memory from_memory,
                      std::uintptr_t from) {
  wanted_.push_back({.request = request,
                     .to_memory = to_memory,
                     .to = to,
                     .from_memory = from_memory,
                     .from = from});
  post_wanted();
}

void NixlReads::post_wanted() {
  wanted_.remove_if([this](const Wanted& wanted) {
    const LinkId link = wanted.request.link;
    std::uint64_t running = 0;
    for (const Running& each : reads_) running += each.request.link == link ? each.host_bytes : 0;
    if (running >= kMostRunningHostBytes && peers_.contains(link)) return false;
    post(wanted);
    return true;
  });
}

void NixlReads::post(const Wanted& wanted) {
  const auto& [request, to_memory, to, from_memory, from] = wanted;
  try {
    const auto found = peers_.find(request.link);
    require(found != peers_.end(), "its link was closed, or the peer has not described its memory");
    Peer& peer = found->second;
    if (!peer.current) peer.name = agent().meet(peer.metadata);
    peer.current = true;
    const Piece source{.address = from, .bytes = to.bytes};
    reads_.push_back({.request = request,
                      .host_bytes = to_memory.kind == Memory::Kind::device ? 0 : to.bytes,
                      .read = agent().start(agent().prepare_read(
                          {.memory = to_memory, .list = {&to, 1}},
                          {.memory = from_memory, .list = {&source, 1}}, peer.name))});
  } catch (const Error& error) {
    failed_.push_back({.request = request, .failure = error.what()});
  }
}

bool NixlReads::has_live_reads() const {
  return std::ranges::any_of(
      reads_, [this](const Running& each) { return peers_.contains(each.request.link); });
}

void NixlReads::collect(std::vector<Ended>& ended) {
  for (Ended& failure : std::exchange(failed_, {})) ended.push_back(std::move(failure));
  reads_.remove_if([&](const Running& each) {
    try {
      if (!agent_->finished(each.read)) return false;
      ended.push_back({.request = each.request});
    } catch (const Error& error) {
      ended.push_back({.request = each.request, .failure = error.what()});
    }
    return true;
  });
  post_wanted();
  if (!reads_.empty() && Clock::now() >= last_orphaned_ + kOrphanGrace && !has_live_reads()) {
    for (const Running& orphan : reads_)
      ended.push_back({.request = orphan.request, .failure = "its link was closed"});
    reads_.clear();
    agent_.reset();
    unused_.clear();
    for (auto& [link, peer] : peers_) peer = {.metadata = std::move(peer.metadata), .name = {}};
  }
  if (!unused_.empty()) forget_unused();
}

// An orphan's status can no longer be asked for once its peer is forgotten.
void NixlReads::forget_unused() {
  if (!std::ranges::all_of(
          reads_, [this](const Running& each) { return peers_.contains(each.request.link); }))
    return;
  std::ranges::sort(unused_);
  unused_.erase(std::ranges::unique(unused_).begin(), unused_.end());
  for (const std::string& name : std::exchange(unused_, {})) {
    const auto linked = [&](const auto& entry) { return entry.second.name == name; };
    if (std::ranges::none_of(peers_, linked)) agent_->forget(name);
  }
}

Time NixlReads::deadline() const {
  if (!failed_.empty()) return Clock::now();
  if (reads_.empty()) return kNever;
  return Clock::now() + (has_live_reads() ? kNap : kOrphanNap);
}

}  // namespace kvferry::detail
