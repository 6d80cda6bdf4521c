#include "transport/nixl/nixl_transport.hpp"

#include <algorithm>
#include <filesystem>
#include <utility>

#include "runtime/serialize.hpp"

namespace kvferry::detail {
namespace {

// No version of the protocol, whose messages start with theirs.
constexpr std::string_view kNotePrefix = "\xFF\xFF";

/// From the sender: a chunk is ready. From the receiver, with only the ticket: it has been read.
struct Note {
  std::uint64_t ticket = 0;
  ChunkTag tag{};
  std::uint64_t address = 0;
  std::uint64_t bytes = 0;
  bool on_device = false;
  std::int32_t gpu = 0;
  std::string metadata{};  ///< Whenever the receiver lacks the latest.
};

auto fields(Like<Note> auto& x) {
  return std::tie(x.ticket, x.tag.transfer, x.tag.index, x.address, x.bytes, x.on_device, x.gpu,
                  x.metadata);
}

std::string encode(const Note& note) {
  std::string bytes(kNotePrefix);
  Writer(bytes).put(note);
  return bytes;
}

// NIXL does not tell what it would use, and its UCX has the verbs that ours may lack.
bool host_has_rdma() {
  std::error_code absent;
  return !std::filesystem::is_empty("/sys/class/infiniband", absent) && !absent;
}

}  // namespace

NixlTransport::NixlTransport(const Address& listen, const UcxOptions& ucx,
                             const std::string& library)
    : links_(listen, ucx), has_rdma_(!ucx.loopback_only && host_has_rdma()) {
  NixlAgent::Options options{
      .library = library, .loopback_only = ucx.loopback_only, .ipv6 = listen.ipv6()};
  reads_.emplace(options);
  options.serves = true;
  server_.emplace(options);
}

bool NixlTransport::drained() const {
  return links_.drained() && lent_.empty() && lost_.empty() && reads_->idle();
}

void NixlTransport::close(LinkId link, bool linger) {
  links_.close(link, linger);
  forget(link);
}

void NixlTransport::shut_down() noexcept {
  links_.shut_down();
  reads_.reset();
  server_.reset();
}

std::shared_ptr<void> NixlTransport::register_memory(const Buffer& buffer) {
  const NixlReads::Piece whole{.address = reinterpret_cast<std::uintptr_t>(buffer.data()),
                               .bytes = buffer.size()};
  server_->register_memory(buffer.memory(), whole);
  reads_->register_memory(buffer.memory(), whole);
  metadata_ = server_->metadata();
  informed_.clear();
  return nullptr;
}

bool NixlTransport::carries_device_memory(LinkId link) const {
  return has_rdma_ || links_.carries_device_memory(link);
}

void NixlTransport::send_chunk(LinkId link, ChunkTag tag, const Payload& payload,
                               std::uint64_t operation) {
  if (!links_.is_open(link)) {
    lost_.push_back(operation);
    return;
  }
  lent_[++last_ticket_] = {.link = link, .operation = operation};
  links_.send(link, encode({.ticket = last_ticket_,
                            .tag = tag,
                            .address = reinterpret_cast<std::uintptr_t>(payload.data),
                            .bytes = payload.bytes,
                            .on_device = payload.memory.kind == Memory::Kind::device,
                            .gpu = payload.memory.gpu,
                            .metadata = informed_.insert(link).second ? metadata_ : ""}));
}

NixlTransport::Announced NixlTransport::take(Announcement chunk) {
  const Announced taken = *static_cast<Announced*>(chunk);
  announced_.remove_if([chunk](const Announced& each) { return &each == chunk; });
  return taken;
}

void NixlTransport::read_chunk(Announcement chunk, const Payload& payload,
                               std::uint64_t operation) {
  const Announced from = take(chunk);
  reads_->start({.link = from.link, .ticket = from.ticket, .operation = operation}, payload.memory,
                {.address = reinterpret_cast<std::uintptr_t>(payload.data), .bytes = payload.bytes},
                from.memory, from.address);
}

void NixlTransport::drop_chunk(Announcement chunk) {
  const Announced dropped = take(chunk);
  hand_back(dropped.link, dropped.ticket);
}

void NixlTransport::hand_back(LinkId link, std::uint64_t ticket) {
  links_.send(link, encode({.ticket = ticket}));
}

// The peer may still be reading what was lent to it. That can spoil only its own copy, which no
// confirmation will follow.
void NixlTransport::forget(LinkId link) {
  informed_.erase(link);
  reads_->forget(link);
  std::erase_if(lent_, [&](const auto& entry) {
    if (entry.second.link == link) lost_.push_back(entry.second.operation);
    return entry.second.link == link;
  });
}

void NixlTransport::break_off(LinkId link, std::string_view reason) {
  if (!links_.is_open(link)) return;
  close(link, false);
  listener_->on_loss(link, reason);
}

void NixlTransport::on_accept(LinkId link, std::string_view peer) {
  listener_->on_accept(link, peer);
}

void NixlTransport::on_loss(LinkId link, std::string_view reason) {
  forget(link);
  listener_->on_loss(link, reason);
}

void NixlTransport::on_message(LinkId link, std::string_view message) {
  if (message.starts_with(kNotePrefix)) {
    hear_note(link, message.substr(kNotePrefix.size()));
  } else {
    listener_->on_message(link, message);
  }
}

void NixlTransport::on_chunk(LinkId link, ChunkTag /*tag*/, std::uint64_t /*bytes*/,
                             Announcement chunk) {
  links_.drop_chunk(chunk);
  break_off(link, "the peer sent a chunk that is not NIXL's");
}

void NixlTransport::hear_note(LinkId link, std::string_view bytes) {
  Note note;
  try {
    note = from_bytes<Note>(bytes);
  } catch (const Error&) {
    break_off(link, "the peer sent a malformed message");
    return;
  }
  if (is_inbound(link)) {
    const auto lent = lent_.find(note.ticket);
    if (lent == lent_.end() || lent->second.link != link) {
      break_off(link, "the peer has read a chunk that it was not offered");
    } else {
      listener_->on_complete(lent_.extract(lent).mapped().operation, "");
    }
    return;
  }
  if (!note.metadata.empty()) reads_->learn(link, std::move(note.metadata));
  announced_.push_back(
      {.link = link,
       .ticket = note.ticket,
       .memory = note.on_device ? Memory{.kind = Memory::Kind::device, .gpu = note.gpu} : Memory{},
       .address = note.address});
  listener_->on_chunk(link, note.tag, note.bytes, &announced_.back());
}

bool NixlTransport::poll(Transport::Listener& listener) {
  listener_ = &listener;
  const bool active = links_.poll(*this) || !lost_.empty();
  for (const std::uint64_t operation : std::exchange(lost_, {}))
    listener.on_complete(operation, "its link was closed");
  ended_.clear();
  reads_->collect(ended_);
  for (const auto& [request, failure] : ended_) {
    // After a failure NIXL has done with that peer, and only a new link introduces it again.
    if (failure.empty()) {
      hand_back(request.link, request.ticket);
    } else {
      break_off(request.link, failure);
    }
    listener.on_complete(request.operation, failure);
  }
  return active || !ended_.empty();
}

std::optional<int> NixlTransport::prepare_to_sleep() {
  return lost_.empty() ? links_.prepare_to_sleep() : std::nullopt;
}

Time NixlTransport::deadline() const { return std::min(links_.deadline(), reads_->deadline()); }

}  // namespace kvferry::detail
