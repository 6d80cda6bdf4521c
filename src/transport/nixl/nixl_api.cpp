#include "transport/nixl/nixl_api.hpp"

namespace kvferry::detail {
namespace {

NixlApi open_nixl(const std::string& path) {
  // The wheel's module for Amazon's cards loads the system's libefa, if there is one, and with it a
  // second libnl. Loaded that late, the two copies share symbols, and the process crashes at exit.
  dlopen("libefa.so.1", RTLD_NOW | RTLD_LOCAL);
  NixlApi api;
  api.library =
      SharedLibrary(path, {.name = "NIXL",
                           .built_with = KVFERRY_NIXL_LIBRARY,
                           .on_system = "libnixl_capi.so",
                           .remedy = "install kvferry[nixl], or name a libnixl_capi.so in "
                                     "nixl_library"});
#define KVFERRY_FIND(name) api.library.find(api.name, "nixl_capi_" #name)
  KVFERRY_FIND(create_configured_agent);
  KVFERRY_FIND(destroy_agent);
  KVFERRY_FIND(create_params);
  KVFERRY_FIND(params_add);
  KVFERRY_FIND(destroy_params);
  KVFERRY_FIND(create_backend);
  KVFERRY_FIND(destroy_backend);
  KVFERRY_FIND(create_reg_dlist);
  KVFERRY_FIND(reg_dlist_add_desc);
  KVFERRY_FIND(destroy_reg_dlist);
  KVFERRY_FIND(register_mem);
  KVFERRY_FIND(get_local_md);
  KVFERRY_FIND(load_remote_md);
  KVFERRY_FIND(invalidate_remote_md);
  KVFERRY_FIND(create_xfer_dlist);
  KVFERRY_FIND(xfer_dlist_add_desc);
  KVFERRY_FIND(destroy_xfer_dlist);
  KVFERRY_FIND(create_xfer_req);
  KVFERRY_FIND(post_xfer_req);
  KVFERRY_FIND(get_xfer_status);
  KVFERRY_FIND(release_xfer_req);
  KVFERRY_FIND(destroy_xfer_req);
#undef KVFERRY_FIND
  return api;
}

}  // namespace

const NixlApi& NixlApi::load(const std::string& path) {
  return load_once(path, "nixl_library", open_nixl);
}

void NixlApi::check(Status status, const char* doing) {
  if (status < kOk) fail(ErrorCode::system, "NIXL could not ", doing, " (status ", status, ")");
}

}  // namespace kvferry::detail
