// Owners of UCX's objects. Each is for one thread at a time.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "runtime/buffer.hpp"
#include "transport/ucx/rdma_host.hpp"
#include "transport/ucx/ucx_api.hpp"

namespace kvferry::detail {

/// A UCX context, and the memory that is registered with it.
class UcxContext {
 public:
  struct Registration {
    std::shared_ptr<ucp_mem> handle;
    std::string remote_key;  ///< What a peer needs to reach the memory.
  };

  /// `features` has UCP_FEATURE_ bits. `settings` win over the `UCX_*` variables.
  UcxContext(const UcxApi& api, std::uint64_t features, const std::vector<UcxSetting>& settings);

  [[nodiscard]] const UcxApi& api() const { return *api_; }
  [[nodiscard]] ucp_context_h native() const { return context_.get(); }
  /// Registers the buffer on first use. It must outlive the context.
  const Registration& registration(const Buffer& buffer);

 private:
  const UcxApi* api_;
  std::unique_ptr<ucp_context, decltype(UcxApi::ucp_cleanup)> context_;
  std::map<const Buffer*, Registration> registrations_;
};

/// A worker has no listener. Peers reach it by its address, which they get in some other way.
class UcxWorker {
 public:
  explicit UcxWorker(const UcxContext& context);

  [[nodiscard]] ucp_worker_h native() const { return worker_.get(); }
  [[nodiscard]] const std::string& address() const { return address_; }
  /// Returns whether anything happened.
  bool progress() const { return api_->ucp_worker_progress(native()) != 0; }  // NOLINT(*-nodiscard)

 private:
  const UcxApi* api_;
  std::unique_ptr<ucp_worker, decltype(UcxApi::ucp_worker_destroy)> worker_;
  std::string address_;
};

inline ucs_memory_type_t ucx_memory_type(Memory memory) {
  return memory.kind == Memory::Kind::device ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST;
}

}  // namespace kvferry::detail
