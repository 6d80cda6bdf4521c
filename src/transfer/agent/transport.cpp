#include "transfer/agent/transport.hpp"

#include <algorithm>
#include <functional>
#include <utility>

#include "transport/ipc/process_identity.hpp"

namespace kvferry::detail {
namespace {

void require_known(Memory memory) {
  require(
      memory.kind <= Memory::Kind::device && (memory.kind != Memory::Kind::host || memory.gpu == 0),
      "there is no such memory");
}

}  // namespace

Transport::Transport(const AgentOptions& options, const OwnAddresses& own, Arenas& arenas,
                     Doorbell& doorbell, Listener& listener)
    : Transport(options, own, Socket::listen(own.listen), arenas, doorbell, listener) {}

Transport::Transport(const AgentOptions& options, const OwnAddresses& own, Socket port,
                     Arenas& arenas, Doorbell& doorbell, Listener& listener)
    : listener_(&listener),
      loop_(doorbell),
      tls_(options.secret),
      context_{.loop = &loop_, .tls = &tls_, .timeout = to_duration(options.timeout, "timeout")},
      lanes_(options, own.listen, context_, arenas),
      links_(context_, {.on_frame = std::bind_front(&Transport::on_frame, this),
                        .on_loss =
                            [this](LinkId link, const Error& error) {
                              forget(link);
                              listener_->on_loss(link, error);
                            }}),
      chunks_(loop_, links_, lanes_),
      chooser_({.context = context_,
                .links = &links_,
                .lanes = &lanes_,
                .chunks = &chunks_,
                .probes = &probes_},
               {.on_choice = std::bind_front(&Listener::on_lane, listener_),
                .on_failure = std::bind_front(&Transport::fail_link, this)}),
      acceptor_(context_, std::move(port),
                {.on_join = std::bind_front(&Transport::on_join, this),
                 .on_refusal = std::bind_front(&Listener::on_refusal, listener_)}),
      address_(own.advertised.port() == 0 ? own.advertised.with_port(acceptor_.address().port())
                                          : own.advertised) {}

void Transport::connect(LinkId link, const Address& address) {
  links_.connect(link, address, {.address = address_.text()});
  chooser_.add_link(link, address);
}

std::string Transport::on_join(const std::shared_ptr<Connection>& connection,
                               const frame::Join& join, const std::string& peer) {
  if (join.token.empty()) {
    const LinkId link = links_.adopt(connection);
    links_.send(link, frame::Admit{this_host()});
    listener_->on_accept(link, join.address.empty() ? peer : join.address);
    return "";
  }
  try {
    lanes_.tcp().attach(*connection, join);
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

// The link's last messages leave before its lanes close, so that the peer reads the reason first.
void Transport::close(LinkId link, bool linger) {
  links_.close(link, linger);
  forget(link);
}

void Transport::forget(LinkId link) {
  chooser_.remove_link(link);
  lanes_.remove_link(link);
  chunks_.remove_link(link);
}

void Transport::fail_link(LinkId link, const Error& error) {
  if (!links_.is_open(link)) return;
  links_.send(link, frame::Refuse{error.what()});
  close(link, true);
  listener_->on_loss(link, error);
}

void Transport::on_frame(LinkId link, Frame& frame) {
  if (const auto* message = std::get_if<frame::Message>(&frame)) {
    listener_->on_message(link, message->bytes);
    return;
  }
  try {
    if (is_inbound(link)) {
      on_receivers_frame(link, frame);
    } else {
      on_senders_frame(link, frame);
    }
  } catch (const Error& error) {
    fail_link(link, broken_protocol(error));
  }
}

void Transport::on_receivers_frame(LinkId link, Frame& frame) {
  if (const auto* release = std::get_if<frame::Release>(&frame)) {
    chunks_.on_release(link, *release);
  } else if (const auto* request = std::get_if<frame::LaneRequest>(&frame)) {
    offer_lane(link, *request);
  } else if (const auto* probe = std::get_if<frame::ProbeRequest>(&frame)) {
    send_probe(link, *probe);
  } else {
    fail(ErrorCode::invalid_argument, "only a sender may say that");
  }
}

void Transport::on_senders_frame(LinkId link, Frame& frame) {
  if (auto* chunk = std::get_if<frame::Chunk>(&frame)) {
    require_known(chunk->memory);
    Announcement& announcement = chunks_.on_chunk(link, std::move(*chunk));
    if (announcement.chunk.tag.transfer == 0) {
      chooser_.on_probe(announcement);
    } else {
      listener_->on_chunk(announcement);
    }
  } else if (const auto* answer = std::get_if<frame::LaneAnswer>(&frame)) {
    chooser_.on_answer(link, *answer);
  } else if (const auto* admit = std::get_if<frame::Admit>(&frame)) {
    chooser_.set_peer_host(link, admit->host);
  } else {
    fail(ErrorCode::invalid_argument, "only a receiver may say that");
  }
}

void Transport::offer_lane(LinkId link, const frame::LaneRequest& request) {
  frame::LaneAnswer answer{.number = request.number};
  try {
    require_known(request.memory);
    Lane& lane = lanes_.at(request.lane);
    if (!request.dry_run) lanes_.register_arena(request.lane, request.memory, Role::sender);
    answer.details = lane.offer(link, request);
  } catch (const Error& error) {
    answer.refusal = error.what();
  }
  links_.send(link, std::move(answer));
}

void Transport::send_probe(LinkId link, const frame::ProbeRequest& request) {
  const auto refuse = [this, link, number = request.number](const std::string& failure) {
    if (!failure.empty())
      links_.send(link, frame::LaneAnswer{.number = number, .refusal = failure});
  };
  try {
    chunks_.send(link, request.lane, {.transfer = 0, .index = request.number},
                 probes_.source(request.memory, request.bytes), refuse);
  } catch (const Error& error) {
    refuse(error.what());
  }
}

// A lane that has lost a chunk cannot be relied on, and only a new link chooses again.
Lane::Done Transport::completion(LinkId link, std::uint64_t operation) {
  return [this, link, operation](const std::string& failure) {
    if (!failure.empty()) fail_link(link, {ErrorCode::peer_lost, "a chunk was lost: " + failure});
    listener_->on_complete(operation, failure);
  };
}

void Transport::send_chunk(LinkId link, LaneKind lane, ChunkTag tag, const Payload& source,
                           std::uint64_t operation) {
  chunks_.send(link, lane, tag, source, completion(link, operation));
}

void Transport::read_chunk(Announcement& announcement, const Payload& target,
                           std::uint64_t operation) {
  chunks_.read(announcement, target, completion(announcement.link, operation));
}

void Transport::release_chunk(Announcement& announcement) {
  const LinkId link = announcement.link;
  try {
    chunks_.release(announcement);
  } catch (const Error& error) {
    loop_.post([this, link, error] { fail_link(link, broken_protocol(error)); });
  }
}

bool Transport::poll() {
  flush();
  const bool active = lanes_.poll();
  return loop_.poll() || active;
}

Time Transport::prepare_to_sleep() {
  flush();
  const Time lanes = lanes_.prepare_to_sleep();
  return std::min(lanes, loop_.deadline());
}

}  // namespace kvferry::detail
