#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "baselines/pointer_list.hpp"
#include "transport/ucx/ucx_worker.hpp"

namespace kvferry::baselines {

/// Baselines that move a request between two processes of one host, on bare UCX. One process calls
/// a `serve_` method while the other calls the matching `fetch_`; both poll until the transfer
/// ends. Buffers are registered on first use, and must outlive this object.
class UcxWire {
 public:
  explicit UcxWire(const std::string& ucx_library);

  [[nodiscard]] const std::string& address() const { return worker_.address(); }
  /// Both sides must call it.
  void connect(const std::string& address);

  /// Makes one RDMA put for each fragment. The sender describes the destination over `stand_in`, a
  /// local buffer whose offsets, modulo 2^48, equal those in the receiver's `cache`.
  /// `fetch_fragments` returns the number of fragments.
  void serve_fragments(const Buffer& cache, const Span& source, const Span& destination,
                       const Buffer& stand_in);
  std::size_t fetch_fragments(const Buffer& cache);

  /// Gathers by a pointer list, sends one message, and scatters by a pointer list. The two sides
  /// build their lists concurrently.
  void serve_listed(const Buffer& staging, const Span& source, const Span& destination);
  void fetch_listed(const Buffer& staging, const Span& source, const Span& destination);

 private:
  ucp_request_param_t params_for(const Buffer& buffer);
  void await(ucs_status_ptr_t request);
  void send_text(const std::string& text);
  std::string receive_text();
  PointerList& list_for(const Buffer& buffer);

  UcxContext context_;
  UcxWorker worker_;
  ucp_ep_h endpoint_ = nullptr;  ///< The worker closes it.
  std::optional<PointerList> list_;
};

}  // namespace kvferry::baselines
