#pragma once

#include <ucp/api/ucp.h>

#include <string>

#include "runtime/os/shared_library.hpp"

namespace kvferry::detail {

#define KVFERRY_UCX_FUNCTIONS(X)    \
  X(ucp_am_data_release)            \
  X(ucp_am_recv_data_nbx)           \
  X(ucp_am_send_nbx)                \
  X(ucp_cleanup)                    \
  X(ucp_config_modify)              \
  X(ucp_config_read)                \
  X(ucp_config_release)             \
  X(ucp_conn_request_query)         \
  X(ucp_ep_close_nbx)               \
  X(ucp_ep_create)                  \
  X(ucp_ep_query)                   \
  X(ucp_get_version)                \
  X(ucp_init_version)               \
  X(ucp_listener_create)            \
  X(ucp_listener_destroy)           \
  X(ucp_listener_query)             \
  X(ucp_listener_reject)            \
  X(ucp_mem_map)                    \
  X(ucp_mem_unmap)                  \
  X(ucp_request_free)               \
  X(ucp_worker_arm)                 \
  X(ucp_worker_create)              \
  X(ucp_worker_destroy)             \
  X(ucp_worker_get_efd)             \
  X(ucp_worker_progress)            \
  X(ucp_worker_set_am_recv_handler) \
  X(ucs_status_string)

/// UCX's functions, loaded at run time by the first agent. A process without agents never loads
/// UCX, and any build of UCX can replace the one that kvferry was compiled against.
struct UcxApi {
#define KVFERRY_DECLARE(name) decltype(::name)* name = nullptr;  // NOLINT(*-macro-parentheses)
  KVFERRY_UCX_FUNCTIONS(KVFERRY_DECLARE)
#undef KVFERRY_DECLARE

  SharedLibrary library;

  /// `path` is AgentOptions::ucx_library. A process can hold only one UCX.
  static const UcxApi& load(const std::string& path);

  /// Throws "UCX could not `doing`" unless `status` is UCS_OK.
  void check(ucs_status_t status, const std::string& doing) const;
};

}  // namespace kvferry::detail
