#include "transport/nixl/nixl_agent.hpp"

#include <cstdlib>
#include <mutex>

#include "transport/ipc/process_identity.hpp"
#include "transport/nixl/nixl_settings.hpp"

namespace kvferry::detail {
namespace {

// NIXL's progress thread sleeps until there is work, but no longer than this.
constexpr std::uint64_t kMaxSleepUs = 100'000;

int kind_of(Memory memory) {
  return memory.kind == Memory::Kind::device ? NixlApi::kDeviceMemory : NixlApi::kHostMemory;
}

std::uint64_t device_of(Memory memory) {
  return memory.kind == Memory::Kind::device ? static_cast<std::uint64_t>(memory.gpu) : 0;
}

using MallocPtr = std::unique_ptr<void, void (*)(void*)>;

}  // namespace

NixlAgent::NixlAgent(const Options& options)
    : api_(&NixlApi::load(options.library)), agent_(nullptr, api_->destroy_agent) {
  // Creating the first agent loads NIXL's own copy of UCX.
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  const SignalHandlerGuard kept;

  // NIXL refuses a peer that comes back under its old name.
  const std::string name = concat("kvferry-", std::hex, random_token());
  const NixlApi::Config config{.progress_thread = options.serves, .progress_sleep_us = kMaxSleepUs};
  NixlApi::Object made = nullptr;
  NixlApi::check(api_->create_configured_agent(name.c_str(), &config, &made), "start");
  agent_.reset(made);

  const std::string settings = nixl_settings(options.loopback_only, options.ipv6, options.timeout);
  NixlApi::check(api_->create_params(&made), "start");
  const Owned params(made, api_->destroy_params);
  NixlApi::check(api_->params_add(made, "engine_config", settings.c_str()), "start");
  NixlApi::check(api_->create_backend(agent_.get(), "UCX", params.get(), &made),
                 "start its UCX back end with this host's devices, UCX_TLS and UCX_NET_DEVICES");
  api_->destroy_backend(made);  // Only the handle: the agent owns the back end.
}

void NixlAgent::register_memory(Memory memory, AddressRange range) {
  NixlApi::Object made = nullptr;
  NixlApi::check(api_->create_reg_dlist(kind_of(memory), &made), "register memory");
  const Owned list(made, api_->destroy_reg_dlist);
  NixlApi::check(
      api_->reg_dlist_add_desc(made, range.address, range.bytes, device_of(memory), nullptr, 0),
      "register memory");
  NixlApi::check(api_->register_mem(agent_.get(), made, nullptr), "register memory");
}

std::string NixlAgent::metadata() const {
  void* data = nullptr;
  std::size_t bytes = 0;
  NixlApi::check(api_->get_local_md(agent_.get(), &data, &bytes), "describe its memory");
  const MallocPtr owner(data, std::free);
  return {static_cast<const char*>(data), bytes};
}

std::string NixlAgent::add_peer(std::string_view metadata) {
  char* name = nullptr;
  NixlApi::check(api_->load_remote_md(agent_.get(), metadata.data(), metadata.size(), &name),
                 "connect to the peer");
  const MallocPtr owner(name, std::free);
  return name;
}

void NixlAgent::remove_peer(const std::string& peer) noexcept {
  api_->invalidate_remote_md(agent_.get(), peer.c_str());
}

NixlAgent::Owned NixlAgent::describe(const RangeList& ranges) const {
  NixlApi::Object made = nullptr;
  NixlApi::check(api_->create_xfer_dlist(kind_of(ranges.memory), &made), "describe a read");
  Owned list(made, api_->destroy_xfer_dlist);
  for (const auto [address, bytes] : ranges.list) {
    NixlApi::check(api_->xfer_dlist_add_desc(made, address, bytes, device_of(ranges.memory)),
                   "describe a read");
  }
  return list;
}

NixlAgent::Read NixlAgent::prepare_read(const RangeList& to, const RangeList& from,
                                        const std::string& peer) {
  NixlApi::Object made = nullptr;
  NixlApi::check(api_->create_xfer_req(agent_.get(), NixlApi::kRead, describe(to).get(),
                                       describe(from).get(), peer.c_str(), &made, nullptr),
                 "prepare a read");
  return {made, [api = api_, agent = agent_.get()](NixlApi::Object request) {
            api->release_xfer_req(agent, request);
            api->destroy_xfer_req(request);
          }};
}

NixlAgent::Read NixlAgent::start(Read read) {
  NixlApi::check(api_->post_xfer_req(agent_.get(), read.get(), nullptr), "start a read");
  return read;
}

bool NixlAgent::finished(const Read& read) {
  const NixlApi::Status status = api_->get_xfer_status(agent_.get(), read.get());
  NixlApi::check(status, "finish a read");
  return status != NixlApi::kInProgress;
}

}  // namespace kvferry::detail
