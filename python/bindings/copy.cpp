// Binds copy, copy_segments and CopyPolicy.
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "copy/policy.hpp"
#include "kvferry/segments.hpp"

namespace kvferry::python {
namespace {

using Numbers = nb::ndarray<const std::uint64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

std::span<const std::uint64_t> to_span(const Numbers& numbers) {
  return {numbers.data(), numbers.size()};
}

}  // namespace

void bind_copy(nb::module_& module) {
  nb::enum_<CopyMethod>(module, "CopyMethod")
      .value("auto", CopyMethod::automatic)
      .value("kernel", CopyMethod::kernel)
      .value("dma", CopyMethod::dma);
  nb::class_<CopyPolicy>(module, "CopyPolicy")
      .def(nb::init<>())
      .def(
          "__init__",
          [](CopyPolicy* self, CopyMethod method, std::int64_t to_gpu, std::int64_t to_host,
             int sms, std::optional<int> sms_to_host) {
            detail::validate(*new (self) CopyPolicy{.method = method,
                                                    .dma_bytes_to_gpu = to_gpu,
                                                    .dma_bytes_to_host = to_host,
                                                    .max_sms = sms,
                                                    .max_sms_to_host = sms_to_host});
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def_ro("dma_bytes_to_gpu", &CopyPolicy::dma_bytes_to_gpu)
      .def_ro("dma_bytes_to_host", &CopyPolicy::dma_bytes_to_host)
      .def_ro("max_sms", &CopyPolicy::max_sms);
  nb::class_<Buffers>(module, "Buffers").def(nb::init<const std::vector<Array>&>());
  module.def(
      "copy",
      [](const std::vector<Span>& sources, const Span& destination, std::uintptr_t stream,
         const CopyPolicy& policy, bool non_blocking) {
        return to_tuple(copy(sources, destination, to_stream(stream),
                             {.policy = policy, .non_blocking = non_blocking}));
      },
      WithoutGil());
  module.def("copy_segments",
             [](const Numbers& sources, const Numbers& destinations, const Numbers& sizes,
                const Buffers& buffers, std::uintptr_t stream, const CopyPolicy& policy,
                bool non_blocking) {
               const GilRelease release;
               return to_tuple(copy_segments({.sources = to_span(sources),
                                              .destinations = to_span(destinations),
                                              .sizes = to_span(sizes)},
                                             buffers, to_stream(stream),
                                             {.policy = policy, .non_blocking = non_blocking}));
             });
}

}  // namespace kvferry::python
