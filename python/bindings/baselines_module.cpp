// The private module kvferry._baselines: framework-free memory, timers and benchmark baselines for
// the command line. Its calls take raw pointers and check little, so `import kvferry` does not load
// it.
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "baselines/host_fragments.hpp"
#include "baselines/local.hpp"
#include "baselines/nixl_wire.hpp"
#include "baselines/read_floor.hpp"
#include "baselines/ucx_wire.hpp"
#include "bindings.hpp"
#include "runtime/gpu.hpp"

namespace kvferry::python {
namespace {

using namespace baselines;
using Bytes = nb::ndarray<std::uint8_t, nb::c_contig, nb::device::cpu>;

Device device_of(const Buffer& buffer) {
  return buffer.memory().kind == Memory::Kind::device ? Device::gpu() : Device::cpu();
}

std::byte* part_of(const Buffer& buffer, std::size_t offset, const Bytes& host) {
  require(offset + host.size() <= buffer.size(), "the bytes lie outside the buffer");
  return buffer.data() + offset;
}

void bind_buffer(nb::module_& module) {
  nb::class_<Buffer>(module, "Buffer")
      .def("__init__",
           [](Buffer* self, std::size_t bytes, bool on_gpu) {
             new (self) Buffer(Memory::of(on_gpu ? Device::gpu() : Device::cpu()), bytes);
           })
      .def_static("pinned",
                  [](std::size_t bytes) { return Buffer({.kind = Memory::Kind::pinned}, bytes); })
      .def_prop_ro(
          "address",
          [](const Buffer& buffer) { return reinterpret_cast<std::uintptr_t>(buffer.data()); })
      // Not checked against the size: a tiny buffer stands in for a cache that is only planned.
      .def("array",
           [](const std::shared_ptr<Buffer>& buffer, std::size_t offset, std::string dtype,
              std::int64_t item_bytes, std::vector<std::int64_t> shape,
              std::vector<std::int64_t> strides) {
             return Array{.data = reinterpret_cast<void*>(
                              reinterpret_cast<std::uintptr_t>(buffer->data()) + offset),
                          .dtype = {.name = std::move(dtype), .bytes = item_bytes},
                          .shape = std::move(shape),
                          .strides = std::move(strides),
                          .device = device_of(*buffer),
                          .owner = buffer};
           })
      .def("write",
           [](const Buffer& buffer, std::size_t offset, const Bytes& host) {
             copy_and_wait(part_of(buffer, offset, host), host.data(), host.size(),
                           device_of(buffer));
           })
      .def("read", [](const Buffer& buffer, std::size_t offset, const Bytes& host) {
        copy_and_wait(host.data(), part_of(buffer, offset, host), host.size(), device_of(buffer));
      });
}

void bind_wire(nb::module_& module) {
  nb::class_<UcxWire>(module, "UcxWire")
      .def(nb::init<const std::string&>())
      .def_prop_ro("address", [](const UcxWire& wire) { return to_python(wire.address()); })
      .def("connect", [](UcxWire& wire, const nb::bytes& peer) { wire.connect(from_python(peer)); })
      .def("serve_fragments", &UcxWire::serve_fragments, nb::keep_alive<1, 2>())
      .def("fetch_fragments", &UcxWire::fetch_fragments, nb::keep_alive<1, 2>())
      .def("serve_listed", &UcxWire::serve_listed, nb::keep_alive<1, 2>())
      .def("fetch_listed", &UcxWire::fetch_listed, nb::keep_alive<1, 2>());
  nb::class_<NixlWire>(module, "NixlWire")
      .def(nb::init<const std::string&, bool>())
      .def("expose", &NixlWire::expose, nb::keep_alive<1, 2>())
      .def("metadata", [](const NixlWire& wire) { return to_python(wire.metadata()); })
      .def("meet", [](NixlWire& wire, const nb::bytes& peer) { wire.meet(from_python(peer)); })
      .def("read_contiguous", &NixlWire::read_contiguous)
      .def("list_fragments", &NixlWire::list_fragments)
      .def("read_fragments", &NixlWire::read_fragments);
}

void bind_host(nb::module_& module) {
  using Addresses = nb::ndarray<const std::uint64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
  nb::class_<HostFragments>(module, "HostFragments")
      .def("__init__",
           [](HostFragments* self, const Addresses& from, const Addresses& to, std::size_t bytes,
              std::uintptr_t stream) {
             new (self) HostFragments({from.data(), from.size()}, {to.data(), to.size()}, bytes,
                                      to_stream(stream));
           })
      .def("kernel", &HostFragments::kernel)
      .def("batch", &HostFragments::batch)
      .def("one_call_each", &HostFragments::one_call_each);
  module.def("own_stream", [] {
    static const Stream stream = gpu::create_stream();
    return reinterpret_cast<std::uintptr_t>(stream.handle);
  });
}

void bind_functions(nb::module_& module) {
  module.def("gpu_name", [] { return gpu::properties(0).name; });
  module.def("synchronize", [] { gpu::synchronize(Stream{}); });
  module.def("plain_copy", plain_copy);
  module.def("threaded_memcpy", threaded_memcpy);
  module.def("read_floor", [](std::uintptr_t data, std::size_t bytes, std::uintptr_t stream,
                              bool resident, bool streaming, bool overlap) {
    read_floor(reinterpret_cast<const void*>(data), bytes, to_stream(stream),
               {.resident = resident, .streaming = streaming, .overlap = overlap});
  });
  module.def("gather_rows", [](std::uintptr_t from, std::uintptr_t to, std::size_t count,
                               std::size_t bytes, unsigned threads, std::uintptr_t stream) {
    launch_gather_kernel(reinterpret_cast<void* const*>(from), reinterpret_cast<void* const*>(to),
                         count, bytes, threads, to_stream(stream));
  });
  module.def("planning_seconds", planning_seconds);
  module.def("gpu_seconds", [](const nb::callable& work, std::uintptr_t stream) {
    return gpu_seconds([&] { work(); }, to_stream(stream));
  });
}

}  // namespace
}  // namespace kvferry::python

NB_MODULE(_baselines, module) {  // NOLINT: the macro's own code.
  using namespace kvferry::python;
  nb::module_::import_("kvferry._core");  // Binds Array and Span, and translates errors.
  bind_buffer(module);
  bind_wire(module);
  bind_host(module);
  bind_functions(module);
}
