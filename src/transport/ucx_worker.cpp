#include "transport/ucx_worker.hpp"

#include "runtime/require.hpp"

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
  // The receiver posts every read. A put can still land after its receiver has closed the link.
  set("RNDV_SCHEME", "get_zcopy");
  // Several times as fast as the defaults, and fixed because both sides must agree.
  set("TCP_TX_SEG_SIZE", "1M");
  set("TCP_RX_SEG_SIZE", "1M");
  set("SOCKADDR_TLS_PRIORITY", "tcp");
  set("TCP_CM_REUSEADDR", "y");
  // UCX overruns a buffer if a connection's address family is not that of its TCP devices.
  set("TCP_AF_PRIO", ipv6 ? "inet6" : "inet");
  // Arenas are registered explicitly, so UCX has no need to watch the process's allocations.
  set("MEMTYPE_CACHE", "n");
  set("RCACHE_ENABLE", "n");
  if (options.tcp_only) set("TLS", "tcp");
  if (options.loopback_only) set("NET_DEVICES", "lo");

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
