// Binds Agent, Handle, Completions and the agent's log.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <poll.h>

#include <cmath>

#include "bindings.hpp"
#include "kvferry/agent.hpp"
#include "kvferry/completions.hpp"
#include "log_queue.hpp"
#include "transfer/agent/option_checks.hpp"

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
      .def("meta", [](const Handle& handle) { return to_python(handle.meta()); })
      .def(
          "ready",
          [](const Handle& handle, std::optional<std::vector<int>> layers,
             std::optional<std::pair<std::int64_t, std::int64_t>> tokens, std::uintptr_t stream,
             const nb::bytes& meta) {
            ReadyOptions options{.layers = std::move(layers),
                                 .stream = to_stream(stream),
                                 .meta = from_python(meta)};
            if (tokens) options.tokens = {.start = tokens->first, .stop = tokens->second};
            handle.ready(options);
          },
          "layers"_a.none(), "tokens"_a.none(), "stream"_a, "meta"_a)
      .def("progress", &Handle::progress)
      .def("layer_done", &Handle::layer_done)
      .def(
          "wait_layer",
          [](const Handle& handle, int layer, std::uintptr_t stream, double timeout) {
            return handle.wait_layer_within(layer, to_stream(stream), Seconds(timeout));
          },
          WithoutGil())
      // A wait with no time left: cancels unfinished work, drains it, and raises the error.
      .def("conclude", [](const Handle& handle) { handle.wait(Seconds(0)); }, WithoutGil());
}

void bind_completions(nb::module_& module) {
  nb::class_<Completions>(module, "Completions")
      .def(nb::init<>())
      .def("add", &Completions::add)
      .def("take", [](const Completions& completions) { return completions.collect(); })
      .def(
          "wait",
          [](const Completions& completions, double seconds) {
            pollfd event{.fd = completions.descriptor(), .events = POLLIN, .revents = 0};
            const timespec timeout{.tv_sec = 0, .tv_nsec = std::lround(seconds * 1e9)};
            ppoll(&event, 1, &timeout, nullptr);
          },
          WithoutGil())
      .def("descriptor", &Completions::descriptor);
}

void bind_log(nb::module_& module) {
  nb::class_<LogQueue>(module, "LogQueue")
      .def(nb::init<>())
      .def("close", &LogQueue::close)
      .def("take", [](LogQueue& queue) {
        const LogQueue::Lines lines = [&] {
          const GilRelease release;
          return queue.take();
        }();
        nb::list taken;
        for (const auto& [level, text] : lines)
          taken.append(nb::make_tuple(static_cast<int>(level), to_python(text)));
        return taken;
      });
}

void bind_agent(nb::module_& module) {
  nb::enum_<Path>(module, "Path")
      .value("auto", Path::automatic)
      .value("direct", Path::direct)
      .value("staged", Path::staged);
  nb::class_<AgentOptions>(module, "AgentOptions")
      .def(
          "__init__",
          [](AgentOptions* self, std::string listen, std::string secret, Path path,
             std::string transport, std::uint64_t arena_bytes, double timeout,
             std::string ucx_library, std::string nixl_library, bool checksum,
             std::string advertise, std::optional<bool> pack) {
            new (self) AgentOptions{.listen = std::move(listen),
                                    .secret = std::move(secret),
                                    .path = path,
                                    .transport = std::move(transport),
                                    .arena_bytes = arena_bytes,
                                    .timeout = Seconds(timeout),
                                    .ucx_library = std::move(ucx_library),
                                    .nixl_library = std::move(nixl_library),
                                    .checksum = checksum,
                                    .advertise = std::move(advertise),
                                    .pack = pack};
          },
          "listen"_a, "secret"_a, "path"_a, "transport"_a, "arena_bytes"_a, "timeout"_a,
          "ucx_library"_a, "nixl_library"_a, "checksum"_a, "advertise"_a, "pack"_a.none())
      .def("check", [](const AgentOptions& options) { detail::require_valid_options(options); });
  nb::class_<Agent>(module, "Agent")
      .def(
          "__init__",
          [](Agent* self, AgentOptions options, LogQueue& log) {
            const GilRelease release;
            options.log = [&log](LogLevel level, std::string_view text) { log.push(level, text); };
            new (self) Agent(options);
          },
          nb::keep_alive<1, 3>())
      .def_prop_ro("address", &Agent::address)
      .def("stats",
           [](const Agent& agent) {
             const AgentStats stats = agent.stats();
             return NamedCounts{{"arena_bytes", stats.arena_bytes},
                                {"arena_bytes_in_use", stats.arena_bytes_in_use},
                                {"connections", stats.connections},
                                {"open_transfers", stats.open_transfers}};
           })
      .def("metrics", &Agent::metrics)
      .def(
          "send",
          [](Agent& agent, const std::string& key, const Span& span, double ttl, double max_ttl,
             std::uintptr_t stream, bool ready, const nb::bytes& meta) {
            const SendOptions options{.ttl = Seconds(ttl),
                                      .stream = to_stream(stream),
                                      .ready = ready,
                                      .meta = from_python(meta),
                                      .max_ttl = Seconds(max_ttl)};
            const GilRelease release;
            return agent.send(key, span, options);
          },
          "key"_a, "span"_a, "ttl"_a, "max_ttl"_a, "stream"_a, "ready"_a, "meta"_a)
      .def(
          "receive",
          [](Agent& agent, const std::string& key, const Span& span,
             const std::vector<std::string>& sources, int receivers, std::uintptr_t stream,
             double wait_for_send, bool may_stage) {
            return agent.receive(key, span, sources,
                                 {.receivers = receivers,
                                  .stream = to_stream(stream),
                                  .wait_for_send = Seconds(wait_for_send),
                                  .may_stage = may_stage});
          },
          WithoutGil())
      .def("decline", &Agent::decline, WithoutGil())
      .def("renew", &Agent::renew, WithoutGil())
      .def("recall", &Agent::recall, WithoutGil())
      .def(
          "drain", [](Agent& agent, double time) { return agent.drain(Seconds(time)); },
          WithoutGil())
      .def("close", &Agent::close, WithoutGil());
}

}  // namespace

void bind_transfer(nb::module_& module) {
  bind_handle(module);
  bind_completions(module);
  bind_log(module);
  bind_agent(module);
}

}  // namespace kvferry::python
