// The entry point of kvferry._core, and the translation of C++ errors to Python exceptions.
#include <array>
#include <cstring>
#include <exception>
#include <system_error>

#include "bindings.hpp"
#include "kvferry/device.hpp"
#include "kvferry/error.hpp"
#include "runtime/gpu.hpp"

namespace kvferry::python {
namespace {

/// The exception that stands for `error`, from kvferry._errors.
nb::object to_exception(const Error& error) {
  constexpr std::array kClasses{"InvalidArgument", "Mismatch",  "Timeout",
                                "PeerLost",        "Cancelled", "Error"};
  // A message from a peer may not be valid UTF-8.
  const auto size = static_cast<Py_ssize_t>(std::strlen(error.what()));
  const nb::object text = nb::steal(PyUnicode_DecodeUTF8(error.what(), size, "replace"));
  return nb::module_::import_("kvferry._errors")
      .attr(kClasses.at(static_cast<std::size_t>(error.code())))(text);
}

void set_python_error(const Error& error) {
  const nb::object exception = to_exception(error);
  PyErr_SetObject(exception.type().ptr(), exception.ptr());
}

void translate(const std::exception_ptr& thrown, void* /*unused*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    set_python_error(error);
  } catch (const std::system_error& error) {
    set_python_error({ErrorCode::system, error.what()});
  }
}

}  // namespace
}  // namespace kvferry::python

NB_MODULE(_core, module) {  // NOLINT: the macro's own code.
  using namespace kvferry::python;
  // Arrays that an agent's thread released last may outlive the interpreter.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  module.attr("VERSION") = KVFERRY_VERSION;
  module.def("gpu_count", kvferry::gpu_count);
  module.def("gpu_pci_address",
             [](int gpu) { return kvferry::detail::gpu::properties(gpu).pci_address; });
  bind_arrays(module);
  bind_layout(module);
  bind_copy(module);
  bind_transfer(module);
  bind_store(module);
  bind_topk(module);
  bind_sparse(module);
}
