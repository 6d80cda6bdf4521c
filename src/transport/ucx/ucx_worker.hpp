#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "runtime/buffer.hpp"
#include "transport/ucx/ucx_api.hpp"

namespace kvferry::detail {

struct UcxOptions {
  std::string library;
  bool tcp_only = false;
  bool loopback_only = true;
  std::uint64_t extra_features = 0;  ///< UCP_FEATURE_ bits, for benchmarks of other designs.
  bool own_user_only = false;        ///< Refuses connections from other users of the host.
};

/// A UCX context, configured for chunks, and its one worker. For one thread at a time.
class UcxWorker {
 public:
  UcxWorker(const UcxOptions& options, bool ipv6);

  [[nodiscard]] const UcxApi& api() const { return *api_; }
  [[nodiscard]] ucp_context_h context() const { return context_.get(); }
  [[nodiscard]] ucp_worker_h worker() const { return worker_.get(); }

  /// The result holds a `ucp_mem_h`, and must be destroyed before the worker.
  [[nodiscard]] std::shared_ptr<void> register_memory(const Buffer& buffer) const;

 private:
  const UcxApi* api_;
  std::unique_ptr<ucp_context, decltype(UcxApi::ucp_cleanup)> context_;
  std::unique_ptr<ucp_worker, decltype(UcxApi::ucp_worker_destroy)> worker_;
};

inline ucs_memory_type_t ucx_memory_type(Memory memory) {
  return memory.kind == Memory::Kind::device ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST;
}

}  // namespace kvferry::detail
