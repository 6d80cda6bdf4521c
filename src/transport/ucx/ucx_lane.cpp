#include "transport/ucx/ucx_lane.hpp"

#include <cstdlib>
#include <utility>

#include "transport/ucx/rdma_host.hpp"

namespace kvferry::detail {
namespace {

constexpr Duration kMaxCloseTime = std::chrono::seconds(5);

UcxContext start_on_verbs(const std::string& library, Duration timeout) {
  const UcxApi& api = UcxApi::load(library);
  if (!api.has_verbs()) {
    fail(ErrorCode::system, "this UCX has no RDMA verbs; name one that has in ucx_library");
  }
  std::vector<UcxSetting> settings = keepalive_settings(timeout);
  // NOLINTNEXTLINE(concurrency-mt-unsafe): as UCX does.
  settings.push_back({.name = "TLS", .value = rdma_transports(std::getenv("UCX_TLS"))});
  // Arenas are registered, so a read has no need of UCX's bounce buffers.
  settings.push_back({.name = "ZCOPY_THRESH", .value = "16k"});
  return {api, UCP_FEATURE_RMA | UCP_FEATURE_WAKEUP, settings};
}

}  // namespace

UcxLane::UcxLane(EventLoop& loop, const std::string& library, Duration timeout)
    : loop_(&loop),
      context_(start_on_verbs(library, timeout)),
      api_(&context_.api()),
      server_(context_),
      reader_(context_),
      watches_{watch(server_), watch(reader_)} {}

// NOLINTNEXTLINE(bugprone-exception-escape): without memory, the agent could not go on anyway.
UcxLane::~UcxLane() {
  while (!endpoints_.empty()) UcxLane::remove_link(endpoints_.begin()->first);
  const Time limit = Clock::now() + kMaxCloseTime;
  while (!requests_.empty() && Clock::now() < limit) reader_.progress();
}

// The descriptor stays readable until the worker is armed again.
EventLoop::Subscription UcxLane::watch(const UcxWorker& worker) {
  int descriptor = -1;
  api_->check(api_->ucp_worker_get_efd(worker.native(), &descriptor), "make a descriptor");
  return loop_->watch(descriptor, [this, &worker] {
    if (!worker.progress()) api_->ucp_worker_arm(worker.native());
  });
}

std::string UcxLane::offer(LinkId /*link*/, const frame::LaneRequest& /*request*/) {
  return to_wire(UcxOffer{server_.address()});
}

std::string UcxLane::send(LinkId /*link*/, const Payload& source, const Done& /*pushed*/) {
  return to_wire(UcxLocation{.address = reinterpret_cast<std::uintptr_t>(source.data()),
                             .remote_key = context_.registration(*source.buffer).remote_key});
}

void UcxLane::connect(const Offered& offered, const Done& done) {
  if (!endpoints_.contains(offered.route.link)) {
    const auto offer = from_wire<UcxOffer>(offered.details);
    ucp_ep_params_t params{};
    params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                        UCP_EP_PARAM_FIELD_ERR_HANDLER;
    params.address = reinterpret_cast<const ucp_address_t*>(offer.worker_address.data());
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    // The next read reports the failure.
    params.err_handler.cb = [](void* /*argument*/, ucp_ep_h /*failed*/, ucs_status_t /*status*/) {};
    ucp_ep_h endpoint = nullptr;
    api_->check(api_->ucp_ep_create(reader_.native(), &params, &endpoint), "reach the peer");
    endpoints_[offered.route.link] = endpoint;
  }
  loop_->post([done] { done(""); });
}

void UcxLane::read(LinkId link, const frame::Chunk& chunk, const Payload& target,
                   const Done& done) {
  require(endpoints_.contains(link), "the UCX lane is not connected");
  ucp_ep_h endpoint = endpoints_.at(link);
  const auto source = from_wire<UcxLocation>(chunk.location);
  ucp_mem_h registration = context_.registration(*target.buffer).handle.get();
  ucp_rkey_h key = nullptr;
  api_->check(api_->ucp_ep_rkey_unpack(endpoint, source.remote_key.data(), &key),
              "use a remote key");
  ucp_request_param_t params =
      begin_request({.done = done, .remote_key = {key, api_->ucp_rkey_destroy}});
  params.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH | UCP_OP_ATTR_FIELD_MEMORY_TYPE;
  params.memh = registration;
  params.memory_type = ucx_memory_type(target.buffer->memory());
  track(params,
        api_->ucp_get_nbx(endpoint, target.data(), target.bytes, source.address, key, &params));
}

void UcxLane::remove_link(LinkId link) {
  const auto endpoint = endpoints_.extract(link);
  if (!endpoint) return;
  ucp_request_param_t params = begin_request({});
  params.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
  params.flags = UCP_EP_CLOSE_FLAG_FORCE;
  track(params, api_->ucp_ep_close_nbx(endpoint.mapped(), &params));
}

ucp_request_param_t UcxLane::begin_request(Request request) {
  request.lane = this;
  ucp_request_param_t params{};
  params.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
  params.user_data = &requests_.emplace_back(std::move(request));
  params.cb.send = [](void* handle, ucs_status_t status, void* data) {
    auto& ended = *static_cast<Request*>(data);
    ended.lane->api_->ucp_request_free(handle);
    ended.lane->complete(ended, status);
  };
  return params;
}

/// A call that has ended at once returns its status in place of a handle, and gets no callback.
void UcxLane::track(const ucp_request_param_t& params, ucs_status_ptr_t handle) {
  if (!UCS_PTR_IS_PTR(handle))
    complete(*static_cast<Request*>(params.user_data), UCS_PTR_STATUS(handle));
}

void UcxLane::complete(Request& request, ucs_status_t status) {
  if (request.done) {
    const std::string failure =
        status == UCS_OK ? "" : concat("UCX: ", api_->ucs_status_string(status));
    loop_->post([done = std::move(request.done), failure] { done(failure); });
  }
  requests_.remove_if([&](const Request& each) { return &each == &request; });
}

bool UcxLane::poll() {
  const bool served = server_.progress();
  return reader_.progress() || served;
}

// UCX may have deferred work that would not wake a descriptor, so make progress first.
Time UcxLane::prepare_to_sleep() {
  const bool armed = !poll() && api_->ucp_worker_arm(server_.native()) == UCS_OK &&
                     api_->ucp_worker_arm(reader_.native()) == UCS_OK;
  return armed ? kNever : Time{};
}

}  // namespace kvferry::detail
