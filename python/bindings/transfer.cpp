#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "kvferry/agent.hpp"

namespace kvferry::python {
namespace {

using namespace nb::literals;

void bind_handle(nb::module_& module) {
  nb::class_<Handle>(module, "Handle")
      .def("done", &Handle::done)
      .def("cancel", &Handle::cancel)
      .def("stats", [](const Handle& handle) { return to_tuple(handle.stats()); })
      .def(
          "done_within",
          [](const Handle& handle, double time) { return handle.done_within(Seconds(time)); },
          WithoutGil())
      .def("layer_done", &Handle::layer_done)
      .def(
          "wait_layer",
          [](const Handle& handle, int layer, std::uintptr_t stream, double patience) {
            return handle.wait_layer_within(layer, to_stream(stream), Seconds(patience));
          },
          WithoutGil())
      // Ends it now: cancels it as expired unless it is done, drains, and raises its error.
      .def("conclude", [](const Handle& handle) { handle.wait(Seconds(0)); }, WithoutGil());
}

void bind_agent(nb::module_& module) {
  nb::enum_<Path>(module, "Path")
      .value("auto", Path::automatic)
      .value("direct", Path::direct)
      .value("staged", Path::staged);
  nb::class_<Agent>(module, "Agent")
      .def("__init__",
           [](Agent* self, std::string listen, std::string secret, Path path, std::string transport,
              std::uint64_t arena_bytes, double timeout, std::string ucx_library) {
             const GilRelease release;
             new (self) Agent({.listen = std::move(listen),
                               .secret = std::move(secret),
                               .path = path,
                               .transport = std::move(transport),
                               .arena_bytes = arena_bytes,
                               .timeout = Seconds(timeout),
                               .ucx_library = std::move(ucx_library)});
           })
      .def_prop_ro("address", &Agent::address)
      .def("stats",
           [](const Agent& agent) {
             const AgentStats stats = agent.stats();
             return std::tuple(stats.arena_bytes, stats.arena_bytes_in_use, stats.connections);
           })
      .def(
          "send",
          [](Agent& agent, const std::string& key, const Span& span, std::optional<double> ttl,
             std::uintptr_t stream) {
            SendOptions options{.stream = to_stream(stream)};
            if (ttl) options.ttl = Seconds(*ttl);
            return agent.send(key, span, options);
          },
          "key"_a, "span"_a, "ttl"_a.none(), "stream"_a, WithoutGil())
      .def(
          "receive",
          [](Agent& agent, const std::string& key, const Span& span,
             const std::vector<std::string>& sources, int receivers, std::uintptr_t stream) {
            return agent.receive(key, span, sources,
                                 {.receivers = receivers, .stream = to_stream(stream)});
          },
          WithoutGil())
      .def("decline", &Agent::decline, WithoutGil())
      .def("close", &Agent::close, WithoutGil());
}

}  // namespace

void bind_transfer(nb::module_& module) {
  bind_handle(module);
  bind_agent(module);
}

}  // namespace kvferry::python
