#pragma once

#include <ucp/api/ucp.h>
#include <uct/api/uct.h>

#include <string>

#include "runtime/os/shared_library.hpp"

namespace kvferry::detail {

#define KVFERRY_UCX_FUNCTIONS(X) \
  X(ucp_cleanup)                 \
  X(ucp_config_modify)           \
  X(ucp_config_read)             \
  X(ucp_config_release)          \
  X(ucp_ep_close_nbx)            \
  X(ucp_ep_create)               \
  X(ucp_ep_rkey_unpack)          \
  X(ucp_get_nbx)                 \
  X(ucp_get_version)             \
  X(ucp_init_version)            \
  X(ucp_mem_map)                 \
  X(ucp_mem_unmap)               \
  X(ucp_request_free)            \
  X(ucp_rkey_buffer_release)     \
  X(ucp_rkey_destroy)            \
  X(ucp_rkey_pack)               \
  X(ucp_worker_arm)              \
  X(ucp_worker_create)           \
  X(ucp_worker_destroy)          \
  X(ucp_worker_get_address)      \
  X(ucp_worker_get_efd)          \
  X(ucp_worker_progress)         \
  X(ucp_worker_release_address)  \
  X(ucs_status_string)           \
  X(uct_component_query)         \
  X(uct_query_components)        \
  X(uct_release_component_list)

/// UCX's functions, loaded at run time by the first agent that could use RDMA. Any build of UCX can
/// replace the one that kvferry was compiled against.
struct UcxApi {
#define KVFERRY_DECLARE(name) decltype(::name)* name = nullptr;  // NOLINT(*-macro-parentheses)
  KVFERRY_UCX_FUNCTIONS(KVFERRY_DECLARE)
#undef KVFERRY_DECLARE

  SharedLibrary library;

  /// `path` is AgentOptions::ucx_library. A process can hold only one UCX.
  static const UcxApi& load(const std::string& path);

  /// Whether this build of UCX has a module for RDMA verbs that loads here.
  [[nodiscard]] bool has_verbs() const;

  /// Throws "UCX could not `doing`" unless `status` is UCS_OK.
  void check(ucs_status_t status, const std::string& doing) const;
};

}  // namespace kvferry::detail
