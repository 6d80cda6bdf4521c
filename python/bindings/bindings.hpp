// Helpers that all bindings of the private module kvferry._core share. The Python package checks
// the types of arguments before it calls the module.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <unistd.h>

#include <cstdint>
#include <map>
#include <string>
#include <tuple>
#include <utility>

#include "kvferry/device.hpp"
#include "kvferry/stats.hpp"

namespace kvferry::python {

namespace nb = nanobind;

using Triple = std::tuple<std::int64_t, std::int64_t, std::int64_t>;
/// The keyword arguments of a Python dataclass of stats.
using NamedCounts = std::map<std::string, std::uint64_t>;

inline Stream to_stream(std::uintptr_t handle) { return {reinterpret_cast<void*>(handle)}; }

inline std::string from_python(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
inline nb::bytes to_python(const std::string& bytes) {
  return nb::bytes(bytes.data(), bytes.size());
}

/// In the order of kvferry.Stats' fields. A tuple, since every copy returns one and a dict is slow.
inline auto to_tuple(Stats stats) {
  return std::tuple(std::move(stats.path), std::move(stats.reason), stats.bytes, stats.chunks,
                    stats.launches, stats.staging_bytes, stats.wait_seconds, stats.move_seconds,
                    stats.total_seconds, std::move(stats.method), stats.sms, std::move(stats.lane),
                    stats.packed_bytes);
}

/// Releases the arrays whose last reference was dropped without the GIL. Call with the GIL held.
void release_arrays();

/// Releases the GIL for its own lifetime.
class GilRelease {
 public:
  GilRelease() = default;
  GilRelease(const GilRelease&) = delete;
  GilRelease& operator=(const GilRelease&) = delete;
  GilRelease(GilRelease&&) = delete;
  GilRelease& operator=(GilRelease&&) = delete;

  // An exiting interpreter ends a daemon thread that asks for the GIL by unwinding its stack, which
  // would abort the process in this destructor. The thread sleeps until the exit instead.
  ~GilRelease() {
    try {
      PyEval_RestoreThread(thread_);
    } catch (...) {
      while (true) pause();
    }
    release_arrays();
  }

 private:
  PyThreadState* thread_ = PyEval_SaveThread();
};

using WithoutGil = nb::call_guard<GilRelease>;

void bind_arrays(nb::module_& module);
void bind_layout(nb::module_& module);
void bind_copy(nb::module_& module);
void bind_transfer(nb::module_& module);
void bind_store(nb::module_& module);
void bind_topk(nb::module_& module);
void bind_sparse(nb::module_& module);

}  // namespace kvferry::python
