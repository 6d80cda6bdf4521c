#include "transport/ucx/ucx_worker.hpp"

#include "runtime/require.hpp"
#include "transport/ucx/ucx_settings.hpp"

namespace kvferry::detail {
namespace {

ucp_context_h make_context(const UcxApi& api, const UcxOptions& options, bool ipv6) {
  ucp_config_t* raw = nullptr;
  api.check(api.ucp_config_read(nullptr, nullptr, &raw), "read its configuration");
  const std::unique_ptr<ucp_config_t, decltype(api.ucp_config_release)> config(
      raw, api.ucp_config_release);
  const auto set = [&](const char* name, const char* value) {
    api.check(api.ucp_config_modify(raw, name, value), concat("set ", name));
  };
  // The receiver must post every read, because a put can still land after the receiver has closed
  // the link. RNDV_SCHEME is only a preference, and UCX falls back to a put where it cannot get, so
  // the put protocols are disabled too.
  set("RNDV_SCHEME", "get_zcopy");
  set("PROTOS", "^rndv/put/*");
  set("SOCKADDR_TLS_PRIORITY", "tcp");
  set("TCP_CM_REUSEADDR", "y");
  for (const auto [name, value] : ucx_settings(options.loopback_only, ipv6, options.tcp_only))
    set(name, value);

  ucp_params_t params{};
  params.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_NAME;
  params.features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP | options.extra_features;
  params.name = "kvferry";
  ucp_context_h context = nullptr;
  api.check(api.ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &params, raw, &context), "start");
  return context;
}

ucp_worker_h make_worker(const UcxApi& api, ucp_context_h context) {
  ucp_worker_params_t params{};
  params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  params.thread_mode = UCS_THREAD_MODE_SERIALIZED;
  ucp_worker_h worker = nullptr;
  api.check(api.ucp_worker_create(context, &params, &worker), "create a worker");
  return worker;
}

}  // namespace

UcxWorker::UcxWorker(const UcxOptions& options, bool ipv6)
    : api_(&UcxApi::load(options.library)),
      context_(make_context(*api_, options, ipv6), api_->ucp_cleanup),
      worker_(make_worker(*api_, context_.get()), api_->ucp_worker_destroy) {}

std::shared_ptr<void> UcxWorker::register_memory(const Buffer& buffer) const {
  ucp_mem_map_params_t params{};
  params.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE;
  params.address = buffer.data();
  params.length = buffer.size();
  params.memory_type = ucx_memory_type(buffer.memory());
  ucp_mem_h memory = nullptr;
  api_->check(api_->ucp_mem_map(context(), &params, &memory),
              concat("register ", buffer.size(), " B"));
  return {memory, [this](ucp_mem_h mapped) { api_->ucp_mem_unmap(context(), mapped); }};
}

}  // namespace kvferry::detail
