#include "borrowed.hpp"

#include <cstddef>
#include <utility>

#include "runtime/require.hpp"

namespace kvferry::python {

using detail::require;

/// DLPack's table of C functions, version 1. Each returns 0, or sets a Python error.
struct Borrowed::Exchange {
  std::uint32_t major;
  std::uint32_t minor;
  const void* older;
  std::array<void*, 3> unused;
  int (*describe)(void* array, nb::dlpack::dltensor* tensor);
  int (*current_stream)(int device_type, std::int32_t device, void** stream);
};

namespace {

Array import_any(nb::handle array, const char* name) {
  try {
    // An object with the buffer protocol is in host memory, so no stream is involved.
    if (PyObject_CheckBuffer(array.ptr()) != 0) return import_array(array);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): borrow_array reports the cause.
  }
  const nb::object frameworks = nb::module_::import_("kvferry._frameworks");
  return nb::cast<Array>(frameworks.attr("borrow_array")(array, name));
}

}  // namespace

const Borrowed::Exchange* Borrowed::exchange_of(nb::handle array) {
  // A cache of one entry, guarded by the GIL. It holds a reference to the type, so that no other
  // type can reuse the address.
  static PyObject* last_type = nullptr;
  static const Exchange* last = nullptr;
  const nb::handle type = array.type();
  if (type.ptr() == last_type) return last;
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  const Exchange* found = nullptr;
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") != 0) {
    found =
        static_cast<const Exchange*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    if (found->major != 1 || found->describe == nullptr) found = nullptr;
  }
  last = found;
  Py_XDECREF(std::exchange(last_type, type.inc_ref().ptr()));
  return found;
}

Borrowed::Borrowed(nb::handle array, const char* name, int axes)
    : array_(array), name_(name), exchange_(exchange_of(array)) {
  nb::dlpack::dltensor tensor;
  if (exchange_ != nullptr && exchange_->describe(array.ptr(), &tensor) != 0) {
    PyErr_Clear();  // The slow path below reports the cause.
    exchange_ = nullptr;
  }
  if (exchange_ == nullptr) {
    const Array& own = imported_.emplace(import_any(array, name));
    data = own.data;
    dtype = own.dtype;
    device = own.device;
    read_only = own.read_only;
    measure(own.shape.data(), own.strides.data(), static_cast<int>(own.shape.size()), axes);
    return;
  }
  data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  try {
    dtype = to_dtype(tensor.dtype);
    device = to_device(tensor.device.device_type, tensor.device.device_id);
  } catch (const Error& error) {
    detail::fail(error.code(), name, ": ", error.what());
  }
  measure(tensor.shape, tensor.strides, tensor.ndim, axes);
}

void Borrowed::measure(const std::int64_t* shape, const std::int64_t* strides, int found,
                       int axes) {
  require(found == axes, name_, " has ", found, found == 1 ? " axis" : " axes", "; expected ",
          axes);
  rows = shape[0];
  columns = axes == 2 ? shape[1] : 1;
  row_stride = strides == nullptr || rows <= 1 ? columns : strides[0];
  if (strides == nullptr || rows == 0 || columns <= 1) return;
  require(strides[1] == 1, "the columns of ", name_, " are ", strides[1],
          " elements apart; expected 1");
}

Stream Borrowed::current_stream() const {
  Stream stream;
  if (!device.is_gpu()) return stream;
  if (exchange_ == nullptr) {
    const nb::object frameworks = nb::module_::import_("kvferry._frameworks");
    const nb::object handle = frameworks.attr("current_stream_of")(array_, device.index)();
    stream = to_stream(nb::cast<std::uintptr_t>(handle));
  } else if (exchange_->current_stream(nb::device::cuda::value, device.index, &stream.handle) !=
             0) {
    throw nb::python_error();
  }
  return stream;
}

}  // namespace kvferry::python
