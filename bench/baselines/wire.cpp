#include "baselines/wire.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <tuple>

#include "layout/election.hpp"
#include "runtime/gpu.hpp"

namespace kvferry::baselines {
namespace {

constexpr Duration kPatience = std::chrono::minutes(2);
constexpr std::uint64_t kPutsInFlight = 256;

// Looks up a UCX function that the library itself does not load.
#define UCX_FUNCTION(name) \
  (reinterpret_cast<decltype(&::name)>(dlsym(transport_.ucx().api().library.handle(), #name)))

struct RemoteMemory {
  std::uint64_t base = 0;
  std::string key;
};

auto fields(MaybeConst<RemoteMemory> auto& x) { return std::tie(x.base, x.key); }

Share elect_one(const Span& source, const Span& destination) {
  return elect({&Access::data(source), 1}, *Access::data(destination)).front();
}

}  // namespace

Wire::Wire(bool tcp_only, const std::string& ucx_library)
    : transport_(
          Address::parse("127.0.0.1", "listen"),
          {.library = ucx_library, .tcp_only = tcp_only, .extra_features = UCP_FEATURE_RMA}) {}

void Wire::connect(const std::string& address) {
  transport_.connect(link_, Address::parse(address, "the peer"));
}

void Wire::on_loss(LinkId /*link*/, std::string_view reason) { failure_ = reason; }

void Wire::on_chunk(LinkId /*link*/, ChunkTag tag, std::uint64_t /*bytes*/,
                    UcxTransport::Announcement chunk) {
  announced_.push_back({.index = tag.index, .chunk = chunk});
}

void Wire::on_complete(std::uint64_t /*operation*/, std::string_view failure) {
  --unfinished_;
  if (!failure.empty()) failure_ = failure;
}

template <typename Condition>
void Wire::poll_until(const Condition& condition) {
  if (condition()) return;
  const Time limit = Clock::now() + kPatience;
  while (!condition()) {
    if (!transport_.poll(*this) && Clock::now() > limit) failure_ = "the peer is silent";
    if (!failure_.empty()) fail(ErrorCode::peer_lost, "the baseline failed: ", failure_);
  }
}

std::string Wire::next_message() {
  poll_until([this] { return !inbox_.empty(); });
  std::string message = std::move(inbox_.front());
  inbox_.pop_front();
  return message;
}

UcxTransport::Payload Wire::payload(const Buffer& buffer, std::uint64_t offset,
                                    std::uint64_t bytes) {
  require(offset + bytes <= buffer.size(), "the buffer is too small");
  std::shared_ptr<void>& registration = registrations_[&buffer];
  if (!registration) registration = transport_.ucx().register_memory(buffer);
  return {.data = buffer.data() + offset,
          .bytes = bytes,
          .memory = buffer.memory(),
          .registration = registration.get()};
}

void Wire::send_all(const Buffer& from, std::uint64_t bytes, std::uint64_t chunk_bytes) {
  for (std::uint64_t offset = 0; offset < bytes; offset += chunk_bytes) {
    ++unfinished_;
    transport_.send_chunk(link_, {.index = offset / chunk_bytes},
                          payload(from, offset, std::min(chunk_bytes, bytes - offset)), 0);
  }
  poll_until([this] { return unfinished_ == 0; });
}

void Wire::read_all(const Buffer& to, std::uint64_t bytes, std::uint64_t chunk_bytes) {
  for (std::uint64_t posted = 0; posted < bytes; posted += chunk_bytes) {
    poll_until([this] { return !announced_.empty(); });
    const auto [index, chunk] = announced_.front();
    announced_.pop_front();
    const std::uint64_t offset = index * chunk_bytes;
    ++unfinished_;
    transport_.read_chunk(chunk, payload(to, offset, std::min(chunk_bytes, bytes - offset)), 0);
  }
  poll_until([this] { return unfinished_ == 0; });
}

PointerList& Wire::list_for(const Buffer& buffer) {
  return list_ ? *list_ : list_.emplace(buffer.memory().kind == Memory::Kind::device);
}

void Wire::serve_contiguous(const Buffer& from, std::uint64_t bytes, std::uint64_t chunk_bytes) {
  next_message();
  send_all(from, bytes, chunk_bytes);
}

void Wire::fetch_contiguous(const Buffer& to, std::uint64_t bytes, std::uint64_t chunk_bytes) {
  transport_.send(link_, "go");
  read_all(to, bytes, chunk_bytes);
}

void Wire::serve_listed(const Buffer& staging, const Span& source, const Span& destination) {
  next_message();
  const Plan plan = Plan::gather(*Access::data(source), elect_one(source, destination).boxes);
  require(plan.packed_bytes() <= staging.size(), "the buffer is too small");
  list_for(staging).build(plan, staging.data());
  list_for(staging).run();
  send_all(staging, plan.packed_bytes(), plan.packed_bytes());
}

void Wire::fetch_listed(const Buffer& staging, const Span& source, const Span& destination) {
  transport_.send(link_, "go");
  transport_.flush();
  const Plan plan = Plan::scatter(*Access::data(source), elect_one(source, destination).boxes,
                                  *Access::data(destination));
  list_for(staging).build(plan, staging.data());
  read_all(staging, plan.packed_bytes(), plan.packed_bytes());
  list_for(staging).run();
}

std::size_t Wire::fetch_fragments(const Buffer& cache) {
  void* key = nullptr;
  std::size_t key_bytes = 0;
  auto* memory = static_cast<ucp_mem_h>(payload(cache, 0, 0).registration);
  transport_.ucx().api().check(
      UCX_FUNCTION(ucp_rkey_pack)(transport_.ucx().context(), memory, &key, &key_bytes),
      "pack a key");
  transport_.send(link_,
                  to_bytes(RemoteMemory{.base = reinterpret_cast<std::uintptr_t>(cache.data()),
                                        .key = {static_cast<const char*>(key), key_bytes}}));
  UCX_FUNCTION(ucp_rkey_buffer_release)(key);
  return std::stoul(next_message());
}

void Wire::serve_fragments(const Buffer& cache, const Span& source, const Span& destination,
                           const Buffer& stand_in) {
  const UcxApi& api = transport_.ucx().api();
  const auto remote = from_bytes<RemoteMemory>(next_message());
  ucp_ep_h endpoint = transport_.endpoint(link_);
  ucp_rkey_h key = nullptr;
  api.check(UCX_FUNCTION(ucp_ep_rkey_unpack)(endpoint, remote.key.data(), &key), "unpack a key");

  PointerList& list = list_for(cache);
  list.build(Plan::copy({&Access::data(source), 1}, std::array{elect_one(source, destination)},
                        *Access::data(destination)),
             nullptr);
  ucp_request_param_t params{};
  params.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                        UCP_OP_ATTR_FIELD_MEMH | UCP_OP_ATTR_FIELD_MEMORY_TYPE;
  params.memh = static_cast<ucp_mem_h>(payload(cache, 0, 0).registration);
  params.memory_type = ucx_memory_type(cache.memory());
  params.user_data = this;
  params.cb.send = [](void* request, ucs_status_t status, void* self) {
    auto& wire = *static_cast<Wire*>(self);
    wire.transport_.ucx().api().ucp_request_free(request);
    wire.on_complete(0, status == UCS_OK ? "" : "a put failed");
  };
  const auto track = [&](ucs_status_ptr_t request) {
    if (UCS_PTR_IS_PTR(request)) {
      ++unfinished_;
    } else {
      api.check(UCS_PTR_STATUS(request), "put a fragment");
    }
  };
  auto* put = UCX_FUNCTION(ucp_put_nbx);
  const auto origin = reinterpret_cast<std::uintptr_t>(stand_in.data());
  for (const Fragment& fragment : list.fragments()) {
    poll_until([this] { return unfinished_ < kPutsInFlight; });
    track(put(endpoint, reinterpret_cast<const void*>(fragment.from), fragment.bytes,
              remote.base + (fragment.to - origin) % (std::uint64_t{1} << 48U), key, &params));
  }
  params.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
  track(UCX_FUNCTION(ucp_ep_flush_nbx)(endpoint, &params));
  poll_until([this] { return unfinished_ == 0; });
  UCX_FUNCTION(ucp_rkey_destroy)(key);
  transport_.send(link_, std::to_string(list.fragments().size()));
  transport_.flush();
}

}  // namespace kvferry::baselines
