#include "transport/ucx/ucx_api.hpp"

#include <mutex>

#include "runtime/require.hpp"

namespace kvferry::detail {
namespace {

constexpr unsigned kOldestMinor = 16;  // Older versions cannot disable the put protocols.

UcxApi open(const std::string& path) {
  UcxApi api;
  api.library = SharedLibrary(path, {.name = "UCX",
                                     .built_with = KVFERRY_UCX_LIBRARY,
                                     .on_system = "libucp.so.0",
                                     .remedy = "install it, or name a libucp.so in ucx_library"});
#define KVFERRY_FIND(name) api.library.find(api.name, #name);
  KVFERRY_UCX_FUNCTIONS(KVFERRY_FIND)
#undef KVFERRY_FIND
  unsigned major = 0;
  unsigned minor = 0;
  unsigned release = 0;
  api.ucp_get_version(&major, &minor, &release);
  if (major == 1 && minor < kOldestMinor) {
    fail(ErrorCode::system, "UCX is version ", major, '.', minor, "; expected 1.", kOldestMinor,
         " or later");
  }
  return api;
}

}  // namespace

const UcxApi& UcxApi::load(const std::string& path) {
  static std::mutex mutex;
  static UcxApi api;
  const std::scoped_lock lock(mutex);
  if (api.library.handle() == nullptr) api = open(path);
  api.library.require_same(path, "ucx_library");
  return api;
}

void UcxApi::check(ucs_status_t status, const std::string& doing) const {
  if (status != UCS_OK)
    fail(ErrorCode::system, "UCX could not ", doing, ": ", ucs_status_string(status));
}

}  // namespace kvferry::detail
