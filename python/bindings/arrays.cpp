// Imports DLPack arrays as kvferry::Array, and releases them without waiting for the GIL.
#include <nanobind/ndarray.h>

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "borrowed.hpp"
#include "kvferry/cache.hpp"
#include "runtime/require.hpp"

namespace kvferry::python {
namespace {

using detail::concat;
using detail::require;
using Imported = nb::ndarray<nb::ro>;

/// Defers the release of arrays to Python's main thread, or to the next thread that calls kvferry.
/// An agent's thread must not wait for the GIL: its heartbeats would stop while the interpreter is
/// busy.
class Releaser {
 public:
  static void release(const Imported* array) {
    if (PyGILState_Check() != 0) {
      delete array;
      return;
    }
    Releaser& self = get();
    const std::scoped_lock lock(self.mutex_);
    self.waiting_.emplace_back(array);
    self.any_ = true;
    if (!self.scheduled_.exchange(true) && Py_AddPendingCall(on_main_thread, nullptr) != 0) {
      self.scheduled_ = false;
    }
  }

  static void release_waiting() {
    Releaser& self = get();
    if (!self.any_) return;
    std::vector<std::unique_ptr<const Imported>> arrays;  // Destroyed after the unlock.
    const std::scoped_lock lock(self.mutex_);
    arrays.swap(self.waiting_);
    self.any_ = false;
  }

 private:
  static Releaser& get() {
    // Leaked: arrays cannot be freed after the interpreter has exited.
    static auto& self = *new Releaser;
    return self;
  }

  static int on_main_thread(void* /*unused*/) {
    get().scheduled_ = false;
    release_waiting();
    return 0;
  }

  std::mutex mutex_;
  std::vector<std::unique_ptr<const Imported>> waiting_;
  std::atomic<bool> any_ = false;
  std::atomic<bool> scheduled_ = false;
};

}  // namespace

DType to_dtype(nb::dlpack::dtype type) {
  // Indexed by DLPack's type code. The first six names get their bit width appended.
  constexpr std::array kNames{"int",
                              "uint",
                              "float",
                              "opaque",
                              "bfloat",
                              "complex",
                              "bool",
                              "float8_e3m4",
                              "float8_e4m3",
                              "float8_e4m3b11fnuz",
                              "float8_e4m3fn",
                              "float8_e4m3fnuz",
                              "float8_e5m2",
                              "float8_e5m2fnuz",
                              "float8_e8m0fnu",
                              "float6_e2m3fn",
                              "float6_e3m2fn",
                              "float4_e2m1fn"};
  const int bits = type.bits;
  std::string name =
      type.code < kNames.size() ? kNames.at(type.code) : concat("code", +type.code, "_");
  if (type.code < 6 || type.code >= kNames.size()) name += std::to_string(bits);
  if (type.lanes > 1) name += concat("_x", type.lanes);
  require(bits * type.lanes % 8 == 0, "its dtype ", name,
          " is no whole number of bytes; view it as uint8");
  return {.name = name, .bytes = bits * type.lanes / 8};
}

Device to_device(int type, int index) {
  if (type == nb::device::cuda::value) return Device::gpu(index);
  require(type == nb::device::cpu::value || type == nb::device::cuda_host::value,
          "it is on DLPack device type ", type, "; expected the CPU or CUDA");
  return Device::cpu();
}

Array import_array(nb::handle object) {
  nb::ndarray<> writable;
  Imported imported;
  const bool read_only = !nb::try_cast(object, writable, false);
  if (!read_only) imported = Imported(writable);
  require(!read_only || nb::try_cast(object, imported, false), "it cannot be read through DLPack");
  Array array{.data = const_cast<void*>(imported.data()),
              .dtype = to_dtype(imported.dtype()),
              .device = to_device(imported.device_type(), imported.device_id()),
              .read_only = read_only};
  for (std::size_t axis = 0; axis < imported.ndim(); ++axis) {
    array.shape.push_back(static_cast<std::int64_t>(imported.shape(axis)));
    array.strides.push_back(imported.stride(axis));
  }
  array.owner =
      std::shared_ptr<const Imported>(new Imported(std::move(imported)), Releaser::release);
  return array;
}

void release_arrays() { Releaser::release_waiting(); }

void bind_arrays(nb::module_& module) {
  nb::class_<Array>(module, "Array").def_prop_ro("gpu", [](const Array& array) {
    return array.device.is_gpu() ? nb::cast(array.device.index) : nb::none();
  });
  module.def("import_array", import_array);
}

}  // namespace kvferry::python
