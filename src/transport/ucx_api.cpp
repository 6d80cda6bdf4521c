#include "transport/ucx_api.hpp"

#include <dlfcn.h>

#include <array>
#include <csignal>
#include <mutex>

#include "runtime/require.hpp"

namespace kvferry::detail {
namespace {

constexpr unsigned kOldestMinor = 15;

// On loading, UCX takes over these signals for its own debugging, and SIGHUP would no longer end
// the host program.
void* open_keeping_signals(const char* path) {
  constexpr std::array kSignals{SIGHUP, SIGILL, SIGSEGV, SIGBUS, SIGFPE};
  std::array<struct sigaction, kSignals.size()> saved{};
  for (std::size_t i = 0; i < saved.size(); ++i) sigaction(kSignals[i], nullptr, &saved[i]);
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  for (std::size_t i = 0; i < saved.size(); ++i) sigaction(kSignals[i], &saved[i], nullptr);
  return library;
}

UcxApi open(const std::string& path) {
  UcxApi api;
  api.library = open_keeping_signals(path.empty() ? KVFERRY_UCX_LIBRARY : path.c_str());
  if (api.library == nullptr && path.empty()) api.library = open_keeping_signals("libucp.so.0");
  if (api.library == nullptr) {
    fail(ErrorCode::system, "could not load UCX (", dlerror(),  // NOLINT(concurrency-mt-unsafe)
         "); install it, or name a libucp.so in ucx_library");
  }
  const auto find = [&]<typename Function>(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(dlsym(api.library, name));
    if (function == nullptr) fail(ErrorCode::system, "the UCX library '", path, "' lacks ", name);
  };
#define KVFERRY_FIND(name) find(api.name, #name);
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
  if (api.library == nullptr) api = open(path);
  require(path.empty() || dlopen(path.c_str(), RTLD_NOW | RTLD_NOLOAD) == api.library,
          "ucx_library is '", path, "', but an earlier agent of this process loaded another UCX");
  return api;
}

void UcxApi::check(ucs_status_t status, const std::string& doing) const {
  if (status != UCS_OK)
    fail(ErrorCode::system, "UCX could not ", doing, ": ", ucs_status_string(status));
}

}  // namespace kvferry::detail
