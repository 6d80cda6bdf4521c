#include "transport/ucx/ucx_worker.hpp"

#include "runtime/require.hpp"

namespace kvferry::detail {
namespace {

ucp_context_h make_context(const UcxApi& api, std::uint64_t features,
                           const std::vector<UcxSetting>& settings) {
  ucp_config_t* raw = nullptr;
  api.check(api.ucp_config_read(nullptr, nullptr, &raw), "read its configuration");
  const std::unique_ptr<ucp_config_t, decltype(api.ucp_config_release)> config(
      raw, api.ucp_config_release);
  const auto set = [&](const char* name, const char* value) {
    api.check(api.ucp_config_modify(raw, name, value), concat("set ", name));
  };
  // Buffers are registered explicitly, so UCX has no need to watch the process's allocations.
  set("MEMTYPE_CACHE", "n");
  set("RCACHE_ENABLE", "n");
  for (const auto& [name, value] : settings) set(name, value.c_str());

  ucp_params_t params{};
  params.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_NAME;
  params.features = features;
  params.name = "kvferry";
  ucp_context_h context = nullptr;
  api.check(api.ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &params, raw, &context), "start");
  return context;
}

ucp_worker_h make_worker(const UcxContext& context) {
  ucp_worker_params_t params{};
  params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  params.thread_mode = UCS_THREAD_MODE_SERIALIZED;
  ucp_worker_h worker = nullptr;
  context.api().check(context.api().ucp_worker_create(context.native(), &params, &worker),
                      "create a worker");
  return worker;
}

}  // namespace

UcxContext::UcxContext(const UcxApi& api, std::uint64_t features,
                       const std::vector<UcxSetting>& settings)
    : api_(&api), context_(make_context(api, features, settings), api.ucp_cleanup) {}

const UcxContext::Registration& UcxContext::registration(const Buffer& buffer) {
  if (const auto known = registrations_.find(&buffer); known != registrations_.end())
    return known->second;
  ucp_mem_map_params_t params{};
  params.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE;
  params.address = buffer.data();
  params.length = buffer.size();
  params.memory_type = ucx_memory_type(buffer.memory());
  ucp_mem_h memory = nullptr;
  api_->check(api_->ucp_mem_map(native(), &params, &memory),
              concat("register ", buffer.size(), " B"));
  const std::shared_ptr<ucp_mem> handle(memory, [api = api_, context = native()](ucp_mem_h mapped) {
    api->ucp_mem_unmap(context, mapped);
  });
  void* key = nullptr;
  std::size_t key_bytes = 0;
  api_->check(api_->ucp_rkey_pack(native(), memory, &key, &key_bytes), "pack a remote key");
  const std::unique_ptr<void, decltype(api_->ucp_rkey_buffer_release)> owner(
      key, api_->ucp_rkey_buffer_release);
  return registrations_[&buffer] = {.handle = handle,
                                    .remote_key = {static_cast<const char*>(key), key_bytes}};
}

UcxWorker::UcxWorker(const UcxContext& context)
    : api_(&context.api()), worker_(make_worker(context), api_->ucp_worker_destroy) {
  ucp_address_t* address = nullptr;
  std::size_t bytes = 0;
  api_->check(api_->ucp_worker_get_address(native(), &address, &bytes), "give a worker's address");
  address_.assign(reinterpret_cast<const char*>(address), bytes);
  api_->ucp_worker_release_address(native(), address);
}

}  // namespace kvferry::detail
