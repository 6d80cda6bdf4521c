// Loads UCX and NIXL at run time.
#pragma once

#include <dlfcn.h>

#include <array>
#include <csignal>
#include <mutex>
#include <string>

#include "runtime/require.hpp"

namespace kvferry::detail {

/// Restores the signal handlers at the end of the scope. When UCX loads, it installs handlers for
/// its own debugging, after which SIGHUP would no longer end the host program.
class SignalHandlerGuard {
 public:
  SignalHandlerGuard() {
    for (std::size_t i = 0; i < saved_.size(); ++i) sigaction(kSignals[i], nullptr, &saved_[i]);
  }
  ~SignalHandlerGuard() {
    for (std::size_t i = 0; i < saved_.size(); ++i) sigaction(kSignals[i], &saved_[i], nullptr);
  }
  SignalHandlerGuard(const SignalHandlerGuard&) = delete;
  SignalHandlerGuard& operator=(const SignalHandlerGuard&) = delete;
  SignalHandlerGuard(SignalHandlerGuard&&) = delete;
  SignalHandlerGuard& operator=(SignalHandlerGuard&&) = delete;

 private:
  static constexpr std::array kSignals{SIGHUP, SIGILL, SIGSEGV, SIGBUS, SIGFPE};
  std::array<struct sigaction, kSignals.size()> saved_{};
};

/// A dlopen'ed library. It is never unloaded.
class SharedLibrary {
 public:
  /// Where to look if the user gives no path, and the advice to print if loading fails.
  struct Defaults {
    const char* name;
    const char* built_with;
    const char* on_system;
    const char* remedy;
  };

  SharedLibrary() = default;
  SharedLibrary(const std::string& path, const Defaults& defaults) : name_(defaults.name) {
    const SignalHandlerGuard signal_guard;
    handle_ = dlopen(path.empty() ? defaults.built_with : path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (handle_ == nullptr && path.empty())
      handle_ = dlopen(defaults.on_system, RTLD_NOW | RTLD_LOCAL);
    if (handle_ == nullptr) {
      fail(ErrorCode::system, "could not load ", name_, " (",
           dlerror(),  // NOLINT(concurrency-mt-unsafe)
           "); ", defaults.remedy);
    }
  }

  [[nodiscard]] void* handle() const { return handle_; }

  template <typename Function>
  void find(Function*& function, const char* symbol) const {
    function = reinterpret_cast<Function*>(dlsym(handle_, symbol));
    if (function == nullptr) fail(ErrorCode::system, "the ", name_, " library lacks ", symbol);
  }

  /// Throws if `path`, the value of the option named `option`, is not the library already loaded. A
  /// process can load only one copy.
  void require_same(const std::string& path, const char* option) const {
    require(path.empty() || dlopen(path.c_str(), RTLD_NOW | RTLD_NOLOAD) == handle_, option,
            " is '", path, "', but an earlier agent of this process loaded another ", name_);
  }

 private:
  const char* name_ = "";
  void* handle_ = nullptr;
};

/// The process's one `Api`, which has a member `library`. The first call makes it with
/// `open(path)`.
template <typename Api>
const Api& load_once(const std::string& path, const char* option, Api (*open)(const std::string&)) {
  static std::mutex mutex;
  static Api api;
  const std::scoped_lock lock(mutex);
  if (api.library.handle() == nullptr) api = open(path);
  api.library.require_same(path, option);
  return api;
}

}  // namespace kvferry::detail
