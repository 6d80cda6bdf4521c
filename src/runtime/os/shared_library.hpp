// Loading UCX and NIXL at run time.
#pragma once

#include <dlfcn.h>

#include <array>
#include <csignal>
#include <string>

#include "runtime/require.hpp"

namespace kvferry::detail {

/// On loading, UCX takes over some signals for its own debugging, and SIGHUP would no longer end
/// the host program. This puts back the handlers that it found.
class KeepSignals {
 public:
  KeepSignals() {
    for (std::size_t i = 0; i < saved_.size(); ++i) sigaction(kSignals[i], nullptr, &saved_[i]);
  }
  ~KeepSignals() {
    for (std::size_t i = 0; i < saved_.size(); ++i) sigaction(kSignals[i], &saved_[i], nullptr);
  }
  KeepSignals(const KeepSignals&) = delete;
  KeepSignals& operator=(const KeepSignals&) = delete;
  KeepSignals(KeepSignals&&) = delete;
  KeepSignals& operator=(KeepSignals&&) = delete;

 private:
  static constexpr std::array kSignals{SIGHUP, SIGILL, SIGSEGV, SIGBUS, SIGFPE};
  std::array<struct sigaction, kSignals.size()> saved_{};
};

/// A shared library, which stays loaded for good.
class Library {
 public:
  /// What to load if the user names nothing, and what to say if that fails.
  struct Defaults {
    const char* name;
    const char* built_with;
    const char* on_system;
    const char* remedy;
  };

  Library() = default;
  Library(const std::string& path, const Defaults& defaults) : name_(defaults.name) {
    const KeepSignals signal_guard;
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

  /// A process holds only one of each. `path` is the value of `option`.
  void require_same(const std::string& path, const char* option) const {
    require(path.empty() || dlopen(path.c_str(), RTLD_NOW | RTLD_NOLOAD) == handle_, option,
            " is '", path, "', but an earlier agent of this process loaded another ", name_);
  }

 private:
  const char* name_ = "";
  void* handle_ = nullptr;
};

}  // namespace kvferry::detail
