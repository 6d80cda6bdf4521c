#include "transport/nixl/nixl_transport.hpp"

#include <algorithm>
#include <filesystem>
#include <utility>

#include "runtime/serialize.hpp"

namespace kvferry::detail {
namespace {

// Protocol messages start with their version, and no version has this value.
constexpr std::string_view kNoticePrefix = "\xFF\xFF";

/// The sender announces a chunk with a notice. The receiver acknowledges the read with a notice
/// that has only the ticket.
struct ChunkNotice {
  std::uint64_t ticket = 0;
  ChunkTag tag{};
  std::uint64_t address = 0;
  std::uint64_t bytes = 0;
  bool on_device = false;
  std::int32_t gpu = 0;
  std::string metadata{};  ///< Sent only if the receiver lacks the latest.
};

auto fields(MaybeConst<ChunkNotice> auto& x) {
  return std::tie(x.ticket, x.tag.transfer, x.tag.index, x.address, x.bytes, x.on_device, x.gpu,
                  x.metadata);
}

std::string encode(const ChunkNotice& notice) {
  std::string bytes(kNoticePrefix);
  Writer(bytes).put(notice);
  return bytes;
}

// NIXL does not report which transport it would use, and its UCX has verbs even where kvferry's UCX
// lacks them. So look for an RDMA device.
bool host_has_rdma() {
  std::error_code absent;
  return !std::filesystem::is_empty("/sys/class/infiniband", absent) && !absent;
}

}  // namespace

NixlTransport::NixlTransport(const Address& listen, const UcxOptions& ucx,
                             const std::string& library)
    : ucx_(listen, ucx), has_rdma_(!ucx.loopback_only && host_has_rdma()) {
  NixlAgent::Options options{
      .library = library, .loopback_only = ucx.loopback_only, .ipv6 = listen.ipv6()};
  reads_.emplace(options);
  options.serves = true;
  server_.emplace(options);
}

bool NixlTransport::drained() const {
  return ucx_.drained() && outgoing_.empty() && lost_.empty() && reads_->idle();
}

void NixlTransport::close(LinkId link, bool linger) {
  ucx_.close(link, linger);
  remove_link(link);
}

void NixlTransport::shut_down() noexcept {
  ucx_.shut_down();
  reads_.reset();
  server_.reset();
}

std::shared_ptr<void> NixlTransport::register_memory(const Buffer& buffer) {
  const NixlReads::AddressRange whole{.address = reinterpret_cast<std::uintptr_t>(buffer.data()),
                                      .bytes = buffer.size()};
  server_->register_memory(buffer.memory(), whole);
  reads_->register_memory(buffer.memory(), whole);
  metadata_ = server_->metadata();
  metadata_sent_.clear();
  return nullptr;
}

bool NixlTransport::carries_device_memory(LinkId link) const {
  return has_rdma_ || ucx_.carries_device_memory(link);
}

void NixlTransport::send_chunk(LinkId link, ChunkTag tag, const Payload& payload,
                               std::uint64_t operation) {
  if (!ucx_.is_open(link)) {
    lost_.push_back(operation);
    return;
  }
  outgoing_[++last_ticket_] = {.link = link, .operation = operation};
  ucx_.send(link, encode({.ticket = last_ticket_,
                          .tag = tag,
                          .address = reinterpret_cast<std::uintptr_t>(payload.data),
                          .bytes = payload.bytes,
                          .on_device = payload.memory.kind == Memory::Kind::device,
                          .gpu = payload.memory.gpu,
                          .metadata = metadata_sent_.insert(link).second ? metadata_ : ""}));
}

NixlTransport::IncomingChunk NixlTransport::take_incoming(Announcement chunk) {
  const IncomingChunk taken = *static_cast<IncomingChunk*>(chunk);
  incoming_.remove_if([chunk](const IncomingChunk& each) { return &each == chunk; });
  return taken;
}

void NixlTransport::read_chunk(Announcement chunk, const Payload& payload,
                               std::uint64_t operation) {
  const IncomingChunk from = take_incoming(chunk);
  reads_->start({.link = from.link, .ticket = from.ticket, .operation = operation}, payload.memory,
                {.address = reinterpret_cast<std::uintptr_t>(payload.data), .bytes = payload.bytes},
                from.memory, from.address);
}

void NixlTransport::drop_chunk(Announcement chunk) {
  const IncomingChunk dropped = take_incoming(chunk);
  acknowledge(dropped.link, dropped.ticket);
}

void NixlTransport::acknowledge(LinkId link, std::uint64_t ticket) {
  ucx_.send(link, encode({.ticket = ticket}));
}

// The peer may still be reading outgoing chunks whose regions are now reused. That can corrupt only
// the peer's own copy, and the peer's receive fails because no Confirm will follow.
void NixlTransport::remove_link(LinkId link) {
  metadata_sent_.erase(link);
  reads_->remove_link(link);
  std::erase_if(outgoing_, [&](const auto& entry) {
    if (entry.second.link == link) lost_.push_back(entry.second.operation);
    return entry.second.link == link;
  });
}

void NixlTransport::fail_link(LinkId link, std::string_view reason) {
  if (!ucx_.is_open(link)) return;
  close(link, false);
  listener_->on_loss(link, reason);
}

void NixlTransport::on_accept(LinkId link, std::string_view peer) {
  listener_->on_accept(link, peer);
}

void NixlTransport::on_loss(LinkId link, std::string_view reason) {
  remove_link(link);
  listener_->on_loss(link, reason);
}

void NixlTransport::on_message(LinkId link, std::string_view message) {
  if (message.starts_with(kNoticePrefix)) {
    on_notice(link, message.substr(kNoticePrefix.size()));
  } else {
    listener_->on_message(link, message);
  }
}

void NixlTransport::on_chunk(LinkId link, ChunkTag /*tag*/, std::uint64_t /*bytes*/,
                             Announcement chunk) {
  ucx_.drop_chunk(chunk);
  fail_link(link, "the peer sent a chunk that is not NIXL's");
}

void NixlTransport::on_notice(LinkId link, std::string_view bytes) {
  ChunkNotice notice;
  try {
    notice = from_bytes<ChunkNotice>(bytes);
  } catch (const Error&) {
    fail_link(link, "the peer sent a malformed message");
    return;
  }
  if (is_inbound(link)) {
    const auto outgoing = outgoing_.find(notice.ticket);
    if (outgoing == outgoing_.end() || outgoing->second.link != link) {
      fail_link(link, "the peer has read a chunk that it was not offered");
    } else {
      listener_->on_complete(outgoing_.extract(outgoing).mapped().operation, "");
    }
    return;
  }
  if (!notice.metadata.empty()) reads_->set_metadata(link, std::move(notice.metadata));
  incoming_.push_back({.link = link,
                       .ticket = notice.ticket,
                       .memory = notice.on_device
                                     ? Memory{.kind = Memory::Kind::device, .gpu = notice.gpu}
                                     : Memory{},
                       .address = notice.address});
  listener_->on_chunk(link, notice.tag, notice.bytes, &incoming_.back());
}

bool NixlTransport::poll(Transport::Listener& listener) {
  listener_ = &listener;
  const bool active = ucx_.poll(*this) || !lost_.empty();
  for (const std::uint64_t operation : std::exchange(lost_, {}))
    listener.on_complete(operation, "its link was closed");
  ended_.clear();
  reads_->collect(ended_);
  for (const auto& [read, failure] : ended_) {
    // After a failure NIXL disconnects from the peer, and only a new link loads the peer's metadata
    // again.
    if (failure.empty()) {
      acknowledge(read.link, read.ticket);
    } else {
      fail_link(read.link, failure);
    }
    listener.on_complete(read.operation, failure);
  }
  return active || !ended_.empty();
}

std::optional<int> NixlTransport::prepare_to_sleep() {
  return lost_.empty() ? ucx_.prepare_to_sleep() : std::nullopt;
}

Time NixlTransport::deadline() const { return std::min(ucx_.deadline(), reads_->deadline()); }

}  // namespace kvferry::detail
