#include "baselines/ucx_wire.hpp"

#include <dlfcn.h>

#include <array>
#include <deque>
#include <tuple>

#include "layout/election.hpp"
#include "runtime/clock.hpp"
#include "runtime/gpu.hpp"

namespace kvferry::baselines {
namespace {

constexpr Duration kPatience = std::chrono::minutes(2);
constexpr std::size_t kPutsInFlight = 256;
constexpr std::size_t kMaxTextBytes = 4096;
constexpr ucp_tag_t kTextTag = 1;
constexpr ucp_tag_t kBytesTag = 2;
constexpr ucp_tag_t kWholeTag = ~ucp_tag_t{0};

// Looks up a UCX function that the library itself does not load.
#define UCX_FUNCTION(name) \
  (reinterpret_cast<decltype(&::name)>(dlsym(context_.api().library.handle(), #name)))

struct RemoteMemory {
  std::uint64_t base = 0;
  std::string key;
};

auto fields(MaybeConst<RemoteMemory> auto& x) { return std::tie(x.base, x.key); }

Share elect_one(const Span& source, const Span& destination) {
  return elect({&Access::data(source), 1}, *Access::data(destination)).front();
}

std::vector<UcxSetting> baseline_settings() {
  std::vector<UcxSetting> settings{{.name = "NET_DEVICES", .value = "lo"}};
  // By default UCX reads over CUDA IPC only where there is NVLink.
  if (gpu_count() > 0) settings.push_back({.name = "CUDA_IPC_ENABLE_GET_ZCOPY", .value = "on"});
  return settings;
}

}  // namespace

UcxWire::UcxWire(const std::string& ucx_library)
    : context_(UcxApi::load(ucx_library), UCP_FEATURE_RMA | UCP_FEATURE_TAG, baseline_settings()),
      worker_(context_) {}

void UcxWire::connect(const std::string& address) {
  ucp_ep_params_t params{};
  params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
  params.address = reinterpret_cast<const ucp_address_t*>(address.data());
  context_.api().check(context_.api().ucp_ep_create(worker_.native(), &params, &endpoint_),
                       "connect");
}

ucp_request_param_t UcxWire::params_for(const Buffer& buffer) {
  if (buffer.memory().kind == Memory::Kind::device) gpu::select(buffer.memory().gpu);
  ucp_request_param_t params{};
  params.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH | UCP_OP_ATTR_FIELD_MEMORY_TYPE;
  params.memh = context_.registration(buffer).handle.get();
  params.memory_type = ucx_memory_type(buffer.memory());
  return params;
}

void UcxWire::await(ucs_status_ptr_t request) {
  const UcxApi& api = context_.api();
  if (!UCS_PTR_IS_PTR(request)) {
    api.check(UCS_PTR_STATUS(request), "run the baseline");
    return;
  }
  static auto* const status_of = UCX_FUNCTION(ucp_request_check_status);
  const Time limit = Clock::now() + kPatience;
  while (status_of(request) == UCS_INPROGRESS) {
    if (!worker_.progress() && Clock::now() > limit)
      fail(ErrorCode::timeout, "the baseline's peer is silent");
  }
  api.check(status_of(request), "run the baseline");
  api.ucp_request_free(request);
}

void UcxWire::send_text(const std::string& text) {
  const std::string bytes = to_bytes(text);
  const ucp_request_param_t params{};
  await(UCX_FUNCTION(ucp_tag_send_nbx)(endpoint_, bytes.data(), bytes.size(), kTextTag, &params));
}

std::string UcxWire::receive_text() {
  std::string bytes(kMaxTextBytes, '\0');
  const ucp_request_param_t params{};
  await(UCX_FUNCTION(ucp_tag_recv_nbx)(worker_.native(), bytes.data(), bytes.size(), kTextTag,
                                       kWholeTag, &params));
  return Reader(bytes).read<std::string>();
}

PointerList& UcxWire::list_for(const Buffer& buffer) {
  return list_ ? *list_ : list_.emplace(buffer.memory().kind == Memory::Kind::device);
}

void UcxWire::serve_listed(const Buffer& staging, const Span& source, const Span& destination) {
  receive_text();
  const Plan plan = Plan::gather(*Access::data(source), elect_one(source, destination).boxes);
  require(plan.linear_bytes() <= staging.size(), "the buffer is too small");
  list_for(staging).build(plan, staging.data());
  list_for(staging).run();
  const ucp_request_param_t params = params_for(staging);
  await(UCX_FUNCTION(ucp_tag_send_nbx)(endpoint_, staging.data(), plan.linear_bytes(), kBytesTag,
                                       &params));
}

void UcxWire::fetch_listed(const Buffer& staging, const Span& source, const Span& destination) {
  send_text("go");
  const Plan plan = Plan::scatter(*Access::data(source), elect_one(source, destination).boxes,
                                  *Access::data(destination));
  require(plan.linear_bytes() <= staging.size(), "the buffer is too small");
  list_for(staging).build(plan, staging.data());
  const ucp_request_param_t params = params_for(staging);
  await(UCX_FUNCTION(ucp_tag_recv_nbx)(worker_.native(), staging.data(), plan.linear_bytes(),
                                       kBytesTag, kWholeTag, &params));
  list_for(staging).run();
}

std::size_t UcxWire::fetch_fragments(const Buffer& cache) {
  params_for(cache);
  send_text(to_bytes(RemoteMemory{.base = reinterpret_cast<std::uintptr_t>(cache.data()),
                                  .key = context_.registration(cache).remote_key}));
  return std::stoul(receive_text());
}

void UcxWire::serve_fragments(const Buffer& cache, const Span& source, const Span& destination,
                              const Buffer& stand_in) {
  const UcxApi& api = context_.api();
  const auto remote = from_bytes<RemoteMemory>(receive_text());
  const ucp_request_param_t params = params_for(cache);
  ucp_rkey_h key = nullptr;
  api.check(api.ucp_ep_rkey_unpack(endpoint_, remote.key.data(), &key), "unpack a key");

  PointerList& list = list_for(cache);
  list.build(Plan::copy({&Access::data(source), 1}, std::array{elect_one(source, destination)},
                        *Access::data(destination)),
             nullptr);
  auto* put = UCX_FUNCTION(ucp_put_nbx);
  const auto origin = reinterpret_cast<std::uintptr_t>(stand_in.data());
  std::deque<ucs_status_ptr_t> in_flight;
  for (const Fragment& fragment : list.fragments()) {
    in_flight.push_back(put(endpoint_, reinterpret_cast<const void*>(fragment.from), fragment.bytes,
                            remote.base + (fragment.to - origin) % (std::uint64_t{1} << 48U), key,
                            &params));
    if (in_flight.size() < kPutsInFlight) continue;
    await(in_flight.front());
    in_flight.pop_front();
  }
  for (ucs_status_ptr_t request : in_flight) await(request);
  const ucp_request_param_t plain{};
  await(UCX_FUNCTION(ucp_ep_flush_nbx)(endpoint_, &plain));
  api.ucp_rkey_destroy(key);
  send_text(std::to_string(list.fragments().size()));
}

}  // namespace kvferry::baselines
