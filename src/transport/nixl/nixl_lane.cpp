#include "transport/nixl/nixl_lane.hpp"

#include <utility>

namespace kvferry::detail {
namespace {

NixlAgent::AddressRange range_of(const std::byte* data, std::uint64_t bytes) {
  return {.address = reinterpret_cast<std::uintptr_t>(data), .bytes = bytes};
}

NixlAgent::Options serving(NixlAgent::Options options) {
  options.serves = true;
  return options;
}

}  // namespace

NixlLane::NixlLane(EventLoop& loop, const NixlAgent::Options& options)
    : loop_(&loop), server_(serving(options)), reads_(options) {}

void NixlLane::register_memory(const Buffer& buffer, Role role) {
  const NixlAgent::AddressRange whole = range_of(buffer.data(), buffer.size());
  if (role == Role::receiver) {
    reads_.register_memory(buffer.memory(), whole);
  } else if (!served_.contains(&buffer)) {
    server_.register_memory(buffer.memory(), whole);
    served_.insert(&buffer);
    has_metadata_.clear();
  }
}

std::string NixlLane::offer(LinkId link, const frame::LaneRequest& /*request*/) {
  has_metadata_.erase(link);
  return "";
}

std::string NixlLane::send(LinkId link, const Payload& source, const Done& /*pushed*/) {
  register_memory(*source.buffer, Role::sender);
  const NixlLocation location{.address = reinterpret_cast<std::uintptr_t>(source.data()),
                              .metadata = has_metadata_.contains(link) ? "" : server_.metadata()};
  has_metadata_.insert(link);
  return to_wire(location);
}

// NIXL connects with the first read.
void NixlLane::connect(const Offered& /*offered*/, const Done& done) {
  loop_->post([done] { done(""); });
}

/// Returns the chunk's address, and keeps the metadata that came with it.
std::uintptr_t NixlLane::take_location(LinkId link, const frame::Chunk& chunk) {
  auto location = from_wire<NixlLocation>(chunk.location);
  if (!location.metadata.empty()) reads_.set_metadata(link, std::move(location.metadata));
  return location.address;
}

void NixlLane::read(LinkId link, const frame::Chunk& chunk, const Payload& target,
                    const Done& done) {
  const std::uintptr_t source = take_location(link, chunk);
  const Buffer& buffer = *target.buffer;
  register_memory(buffer, Role::receiver);
  reads_.start({.link = link, .done = done}, buffer.memory(), range_of(target.data(), target.bytes),
               chunk.memory, source);
}

void NixlLane::remove_link(LinkId link) {
  has_metadata_.erase(link);
  reads_.remove_link(link);
}

bool NixlLane::poll() {
  ended_.clear();
  reads_.collect(ended_);
  for (NixlReads::ReadResult& each : ended_)
    loop_->post([ended = std::move(each)] { ended.id.done(ended.failure); });
  return !ended_.empty();
}

}  // namespace kvferry::detail
