// The part of NIXL's C interface that kvferry calls. NIXL's wheel has the library, but no header.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "runtime/os/shared_library.hpp"

namespace kvferry::detail {

/// NIXL's functions, loaded at run time by the first agent that uses NIXL. Each symbol is the
/// member's name with the prefix `nixl_capi_`.
struct NixlApi {
  using Object = void*;
  using Status = int;

  static constexpr Status kOk = 0;
  static constexpr Status kInProgress = 1;
  static constexpr int kHostMemory = 0;
  static constexpr int kDeviceMemory = 1;
  static constexpr int kRead = 0;

  struct Config {
    bool progress_thread = false;
    bool listener_thread = false;
    int listener_port = 0;
    int locking = 0;
    unsigned workers = 1;
    std::uint64_t progress_sleep_us = 0;
    std::uint64_t listener_sleep_us = 0;
    bool telemetry = false;
  };

  Status (*create_configured_agent)(const char* name, const Config*, Object* agent) = nullptr;
  Status (*destroy_agent)(Object) = nullptr;
  Status (*create_params)(Object*) = nullptr;
  Status (*params_add)(Object, const char* key, const char* value) = nullptr;
  Status (*destroy_params)(Object) = nullptr;
  Status (*create_backend)(Object agent, const char* plugin, Object params, Object*) = nullptr;
  Status (*destroy_backend)(Object) = nullptr;

  Status (*create_reg_dlist)(int memory, Object*) = nullptr;
  Status (*reg_dlist_add_desc)(Object, std::uintptr_t address, std::size_t bytes,
                               std::uint64_t device, const void*, std::size_t) = nullptr;
  Status (*destroy_reg_dlist)(Object) = nullptr;
  Status (*register_mem)(Object agent, Object list, Object options) = nullptr;

  // The caller must pass the results of these two functions to free().
  Status (*get_local_md)(Object agent, void** data, std::size_t* bytes) = nullptr;
  Status (*load_remote_md)(Object agent, const void* data, std::size_t bytes,
                           char** name) = nullptr;
  Status (*invalidate_remote_md)(Object agent, const char* name) = nullptr;

  Status (*create_xfer_dlist)(int memory, Object*) = nullptr;
  Status (*xfer_dlist_add_desc)(Object, std::uintptr_t address, std::size_t bytes,
                                std::uint64_t device) = nullptr;
  Status (*destroy_xfer_dlist)(Object) = nullptr;
  Status (*create_xfer_req)(Object agent, int operation, Object local, Object remote,
                            const char* peer, Object* request, Object options) = nullptr;
  Status (*post_xfer_req)(Object agent, Object request, Object options) = nullptr;
  Status (*get_xfer_status)(Object agent, Object request) = nullptr;
  Status (*release_xfer_req)(Object agent, Object request) = nullptr;
  Status (*destroy_xfer_req)(Object request) = nullptr;

  SharedLibrary library;

  /// `path` is AgentOptions::nixl_library.
  static const NixlApi& load(const std::string& path);

  /// Throws "NIXL could not `doing`" if `status` is an error.
  static void check(Status status, const char* doing);
};

}  // namespace kvferry::detail
