#include "transfer/agent/chunk_exchange.hpp"

#include <utility>

#include "runtime/gpu.hpp"

namespace kvferry::detail {
namespace {

constexpr const char* kLinkClosed = "its link was closed";

// UCX uses the thread's current GPU, also in later calls that only make progress.
void select_gpu_of(const Payload& payload) {
  const Memory memory = payload.buffer->memory();
  if (memory.kind == Memory::Kind::device) gpu::select(memory.gpu);
}

}  // namespace

Lane::Done ChunkExchange::track_operation(Lane::Done done) {
  ++open_operations_;
  return [this, done = std::move(done)](const std::string& failure) {
    --open_operations_;
    done(failure);
  };
}

void ChunkExchange::post(Lane::Done done, std::string failure) {
  loop_->post([done = std::move(done), failure = std::move(failure)] { done(failure); });
}

void ChunkExchange::send(LinkId link, LaneKind lane, ChunkTag tag, const Payload& source,
                         Lane::Done done) {
  done = track_operation(std::move(done));
  frame::Chunk chunk{.ticket = ++last_ticket_,
                     .tag = tag,
                     .lane = lane,
                     .memory = source.buffer->memory(),
                     .bytes = source.bytes};
  try {
    require(links_->is_open(link), kLinkClosed);
    require(!pushes_chunks(lane) || chunk.memory.kind != Memory::Kind::device,
            "this lane cannot carry GPU memory");
    select_gpu_of(source);
    chunk.location = lanes_->at(lane).send(link, source, done);
  } catch (const Error& error) {
    post(std::move(done), error.what());
    return;
  }
  if (!pushes_chunks(lane)) outgoing_[chunk.ticket] = {.link = link, .done = std::move(done)};
  links_->send(link, std::move(chunk));
}

void ChunkExchange::on_release(LinkId link, const frame::Release& release) {
  const auto found = outgoing_.find(release.ticket);
  require(found != outgoing_.end() && found->second.link == link,
          "it has released a chunk that it was not offered");
  outgoing_.extract(found).mapped().done("");
}

ChunkExchange::Incoming& ChunkExchange::on_chunk(LinkId link, frame::Chunk chunk) {
  auto incoming = std::make_unique<Incoming>(Incoming{.link = link, .chunk = std::move(chunk)});
  Incoming* key = incoming.get();
  return *(incoming_[key] = std::move(incoming));
}

ChunkExchange::Incoming ChunkExchange::take(Incoming& incoming) {
  return std::move(*incoming_.extract(&incoming).mapped());
}

void ChunkExchange::read(Incoming& incoming, const Payload& target, Lane::Done done) {
  const Incoming taken = take(incoming);
  const frame::Chunk& chunk = taken.chunk;
  done = track_operation([this, link = taken.link, lane = chunk.lane, ticket = chunk.ticket,
                          done = std::move(done)](const std::string& failure) {
    if (!pushes_chunks(lane)) links_->send(link, frame::Release{ticket});
    done(failure);
  });
  try {
    select_gpu_of(target);
    lanes_->at(chunk.lane).read(taken.link, chunk, target, done);
  } catch (const Error& error) {
    post(std::move(done), error.what());
  }
}

std::byte* ChunkExchange::borrow(Incoming& incoming, Device reader) {
  incoming.borrowed = lanes_->shared_memory().borrow(incoming.link, incoming.chunk, reader);
  return incoming.borrowed.get();
}

void ChunkExchange::release(Incoming& incoming) {
  const Incoming taken = take(incoming);
  if (!links_->is_open(taken.link)) return;
  lanes_->at(taken.chunk.lane).skip(taken.link, taken.chunk);
  if (!pushes_chunks(taken.chunk.lane))
    links_->send(taken.link, frame::Release{taken.chunk.ticket});
}

// The peer may still be reading chunks whose regions are now reused. That can spoil only the peer's
// own copy, and the peer's receive fails because no Confirm will follow.
void ChunkExchange::remove_link(LinkId link) {
  std::erase_if(outgoing_, [&](const auto& entry) {
    if (entry.second.link == link) post(entry.second.done, kLinkClosed);
    return entry.second.link == link;
  });
}

}  // namespace kvferry::detail
