#include "transport/tcp/tcp_lane.hpp"

#include <openssl/rand.h>

#include <algorithm>
#include <utility>

#include "runtime/cpu/thread_pool.hpp"

namespace kvferry::detail {
namespace {

constexpr unsigned kMaxLaneThreads = 8;
// Many peers keep all threads busy with fewer streams each, and each stream costs a descriptor.
constexpr std::size_t kStreamsForAllLinks = 128;
// A shorter slice would gain less from a thread of its own than waking that thread costs.
constexpr std::uint64_t kMinSliceBytes = 256U << 10U;
constexpr std::size_t kTokenBytes = 16;

std::uint64_t divide_up(std::uint64_t count, std::uint64_t by) { return (count + by - 1) / by; }

std::string make_token() {
  std::string token(kTokenBytes, '\0');
  require_openssl(RAND_bytes(reinterpret_cast<unsigned char*>(token.data()), kTokenBytes) == 1,
                  "make a random token");
  return token;
}

}  // namespace

bool TcpLane::LinkStreams::complete() const {
  return !attached.empty() && std::ranges::find(attached, false) == attached.end();
}

/// Starts the threads if they are not running.
std::uint32_t TcpLane::streams_for_new_link() {
  if (threads_.empty()) {
    // Half of the cores are left for gathers, scatters and the engine.
    std::vector<std::unique_ptr<TcpLaneThread>> started(
        std::clamp(usable_cores() / 2, 2U, kMaxLaneThreads));
    for (auto& thread : started) thread = std::make_unique<TcpLaneThread>();
    threads_ = std::move(started);
  }
  return static_cast<std::uint32_t>(
      std::clamp<std::size_t>(kStreamsForAllLinks / (links_.size() + 1), 1, threads_.size()));
}

TcpLane::LinkStreams& TcpLane::add_link(LinkId link) {
  const auto [entry, fresh] = links_.try_emplace(link);
  if (fresh) entry->second.first_thread = next_thread_++;
  return entry->second;
}

TcpLane::LinkStreams& TcpLane::complete_link(LinkId link) {
  const auto found = links_.find(link);
  require(found != links_.end() && found->second.complete(), "the TCP lane is not connected");
  return found->second;
}

TcpLaneThread& TcpLane::thread_of(const LinkStreams& streams, std::size_t index) {
  return *threads_[(streams.first_thread + index) % threads_.size()];
}

std::string TcpLane::offer(LinkId link, const frame::LaneRequest& /*request*/) {
  const std::uint32_t count = streams_for_new_link();
  LinkStreams& streams = add_link(link);
  if (streams.token.empty()) streams.token = make_token();
  return to_wire(TcpOffer{.token = streams.token, .max_streams = count});
}

void TcpLane::attach(Connection& connection, const frame::Join& join) {
  const auto found = std::ranges::find_if(
      links_, [&](const auto& entry) { return entry.second.token == join.token; });
  require(found != links_.end(), "the stream belongs to no link of this agent");
  std::vector<bool>& attached = found->second.attached;
  require(join.index < join.count && join.count <= threads_.size(), "there is no such stream");
  if (attached.empty()) attached.resize(join.count);
  require(join.count == attached.size() && !attached[join.index], "the stream is open already");
  connection.send(frame::Admit{});
  attach_stream(found->first, join.index, connection);
}

void TcpLane::attach_stream(LinkId link, std::uint32_t index, Connection& connection) {
  LinkStreams& streams = links_.at(link);
  thread_of(streams, index).add(link, connection.release_stream(), is_inbound(link));
  streams.attached[index] = true;
}

void TcpLane::connect(const Offered& offered, const Done& done) {
  const LinkId link = offered.route.link;
  if (links_.contains(link)) {
    complete_link(link);
    context_.loop->post([done] { done(""); });
    return;
  }
  const auto offer = from_wire<TcpOffer>(offered.details);
  require(!offer.token.empty() && offer.max_streams > 0, "the offer has no streams");
  const std::uint32_t count = std::min(offer.max_streams, streams_for_new_link());
  std::map<std::uint64_t, Dialing> dialing;
  for (std::uint32_t index = 0; index < count; ++index) {
    auto connection = Connection::dial(context_, offered.peer,
                                       {.token = offer.token, .index = index, .count = count});
    connection->set_owner(*this, ++last_dial_);
    dialing[last_dial_] = {.link = link, .index = index, .connection = std::move(connection)};
  }
  dialing_.merge(dialing);
  LinkStreams& streams = add_link(link);
  streams.attached.resize(count);
  streams.connected = done;
  streams.deadline = context_.loop->at(Clock::now() + context_.timeout, [this, link] {
    end_connect(link, "the peer did not answer further connections");
  });
}

void TcpLane::on_frame(std::uint64_t id, Frame& /*admit*/) {
  const Dialing admitted = std::move(dialing_.extract(id).mapped());
  attach_stream(admitted.link, admitted.index, *admitted.connection);
  if (links_.at(admitted.link).complete()) end_connect(admitted.link, "");
}

void TcpLane::on_failure(std::uint64_t id, const Error& error) {
  end_connect(dialing_.at(id).link, error.what());
}

void TcpLane::end_connect(LinkId link, const std::string& failure) {
  std::erase_if(dialing_, [&](const auto& entry) { return entry.second.link == link; });
  LinkStreams& streams = links_.at(link);
  streams.deadline.reset();
  if (Done done = std::exchange(streams.connected, {}))
    context_.loop->post([done = std::move(done), failure] { done(failure); });
}

std::string TcpLane::send(LinkId link, const Payload& source, const Done& pushed) {
  LinkStreams& streams = complete_link(link);
  const std::uint64_t count = streams.attached.size();
  const TcpLocation location{
      .first_stream = streams.next_stream,
      .slice_bytes = std::max(kMinSliceBytes, divide_up(source.bytes, count))};
  queue_slices(link, location, source.data(), source.bytes, pushed);
  streams.next_stream = static_cast<std::uint32_t>(
      (streams.next_stream + divide_up(source.bytes, location.slice_bytes)) % count);
  return to_wire(location);
}

void TcpLane::read(LinkId link, const frame::Chunk& chunk, const Payload& target,
                   const Done& done) {
  queue_slices(link, from_wire<TcpLocation>(chunk.location), target.data(), target.bytes, done);
}

void TcpLane::skip(LinkId link, const frame::Chunk& chunk) {
  queue_slices(link, from_wire<TcpLocation>(chunk.location), nullptr, chunk.bytes, {});
}

void TcpLane::queue_slices(LinkId link, TcpLocation location, std::byte* data, std::uint64_t bytes,
                           const Done& done) {
  const LinkStreams& streams = complete_link(link);
  const std::size_t count = streams.attached.size();
  require(location.slice_bytes > 0 && bytes / location.slice_bytes <= count,
          "a chunk has more slices than its lane has streams");
  const auto completion = std::make_shared<ChunkCompletion>(*context_.loop, done);
  std::size_t index = location.first_stream;
  for (std::uint64_t at = 0; at < bytes; ++index) {
    const std::uint64_t size = std::min(location.slice_bytes, bytes - at);
    thread_of(streams, index % count)
        .queue(link, {.data = data == nullptr ? nullptr : reinterpret_cast<char*>(data + at),
                      .bytes = size,
                      .completion = completion});
    at += size;
  }
}

void TcpLane::remove_link(LinkId link) {
  if (!links_.contains(link)) return;
  end_connect(link, "its link was closed");
  const LinkStreams streams = std::move(links_.extract(link).mapped());
  for (std::size_t index = 0; index < streams.attached.size(); ++index) {
    if (streams.attached[index]) thread_of(streams, index).remove(link);
  }
}

}  // namespace kvferry::detail
