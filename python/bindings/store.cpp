// Binds Store, StoreServer and page_keys.
#include "kvferry/store.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <memory>

#include "bindings.hpp"
#include "object_store.hpp"
#include "runtime/os/memory_limit.hpp"
#include "runtime/require.hpp"
#include "store/schema/checks.hpp"

namespace kvferry::python {
namespace {

using namespace nb::literals;
using Tokens = nb::ndarray<const std::int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
/// A hit as kvferry.Hit holds and pickles it.
using HitTuple = std::tuple<std::int64_t, std::uint64_t, std::uint64_t, std::int64_t, std::int64_t>;
using TiersTuple = std::tuple<bool, bool>;
using EventTuple =
    std::tuple<std::uint64_t, std::string, nb::bytes, std::int64_t, TiersTuple, TiersTuple>;

PageKeys to_keys(const nb::list& list) {
  PageKeys keys;
  for (const nb::handle key : list) {
    detail::require(PyBytes_Check(key.ptr()), "key ", keys.size(), " has type ",
                    Py_TYPE(key.ptr())->tp_name, "; expected bytes");
    keys.push_back({PyBytes_AS_STRING(key.ptr()), static_cast<std::size_t>(Py_SIZE(key.ptr()))});
  }
  return keys;
}

nb::list make_keys(const Tokens& tokens, std::int64_t page_tokens, const nb::bytes& salt,
                   const std::map<std::int64_t, nb::bytes>& extra, const nb::list& known) {
  KeyOptions options{.salt = from_python(salt), .known = to_keys(known)};
  for (const auto& [position, bytes] : extra) options.extra[position] = from_python(bytes);
  PageKeys keys;
  {
    const GilRelease release;
    keys = page_keys({tokens.data(), tokens.size()}, page_tokens, options);
  }
  nb::list list;
  for (std::size_t i = 0; i < keys.size(); ++i)
    list.append(nb::bytes(keys[i].data(), keys[i].size()));
  return list;
}

NamedCounts by_name(const StoreStats& stats) {
  return {{"pages", stats.pages},
          {"host_bytes", stats.host_bytes},
          {"host_bytes_in_use", stats.host_bytes_in_use},
          {"pinned_bytes", stats.pinned_bytes},
          {"disk_bytes", stats.disk_bytes},
          {"disk_bytes_in_use", stats.disk_bytes_in_use},
          {"clients", stats.clients},
          {"leases", stats.leases},
          {"moves", stats.moves},
          {"lookups", stats.lookups},
          {"lookup_tokens", stats.lookup_tokens},
          {"hit_tokens", stats.hit_tokens},
          {"put_bytes", stats.put_bytes},
          {"restored_bytes", stats.restored_bytes},
          {"demoted_bytes", stats.demoted_bytes},
          {"promoted_bytes", stats.promoted_bytes},
          {"evicted_pages", stats.evicted_pages},
          {"dropped_pages", stats.dropped_pages},
          {"expired_leases", stats.expired_leases},
          {"abandoned_puts", stats.abandoned_puts},
          {"corrupt_parts", stats.corrupt_parts},
          {"disk_errors", stats.disk_errors},
          {"unsaved_pages", stats.unsaved_pages},
          {"late_lookups", stats.late_lookups},
          {"has_cluster", stats.has_cluster},
          {"cluster_up", stats.cluster_up},
          {"cluster_hit_tokens", stats.cluster_hit_tokens},
          {"cluster_sent_bytes", stats.cluster_sent_bytes},
          {"cluster_received_bytes", stats.cluster_received_bytes},
          {"cluster_errors", stats.cluster_errors},
          {"unshared_pages", stats.unshared_pages}};
}

HitTuple from_hit(const Hit& hit) {
  return {hit.tokens, hit.store, hit.lease, hit.disk_tokens, hit.cluster_tokens};
}

Hit to_hit(const HitTuple& tuple) {
  const auto [tokens, store, lease, disk_tokens, cluster_tokens] = tuple;
  return {.tokens = tokens,
          .store = store,
          .lease = lease,
          .disk_tokens = disk_tokens,
          .cluster_tokens = cluster_tokens};
}

auto read_events(Store& store, std::optional<std::uint64_t> after) {
  PageEvents found;
  {
    const GilRelease release;
    found = store.events(after);
  }
  std::vector<EventTuple> events;
  events.reserve(found.events.size());
  for (const PageEvent& event : found.events) {
    events.emplace_back(event.sequence, event.model, to_python(event.key), event.position,
                        TiersTuple(event.before.host, event.before.disk),
                        TiersTuple(event.after.host, event.after.disk));
  }
  return std::tuple(std::move(events), found.last, found.lost);
}

auto read_usage(const Store& store) {
  using Count = std::uint64_t;
  std::vector<std::tuple<std::string, Count, Count, Count, Count>> models;
  for (const ModelUsage& usage : store.usage())
    models.emplace_back(usage.model, usage.host_pages, usage.host_bytes, usage.disk_pages,
                        usage.disk_bytes);
  return models;
}

void bind_spec(nb::module_& module) {
  nb::class_<CacheSpec>(module, "CacheSpec")
      .def("__init__",
           [](CacheSpec* self, std::string model, const Triple& shard) {
             new (self) CacheSpec{.model = std::move(model),
                                  .token_shard = std::make_from_tuple<TokenShard>(shard),
                                  .planes = {}};
           })
      .def("add_plane",
           [](CacheSpec& spec, const std::string& name, const std::string& dtype,
              std::int64_t item_bytes, const std::string& format,
              const std::vector<std::int64_t>& row_shape, const std::vector<int>& layers,
              const Triple& heads, std::int64_t tokens_per_row, std::int64_t window, bool state,
              std::int64_t block_tokens) {
             spec.planes.push_back({.name = name,
                                    .dtype = {.name = dtype, .bytes = item_bytes},
                                    .format = format,
                                    .row_shape = row_shape,
                                    .layers = layers,
                                    .heads = std::make_from_tuple<Heads>(heads),
                                    .tokens_per_row = tokens_per_row,
                                    .window = window,
                                    .state = state,
                                    .group = {},
                                    .block_tokens = block_tokens});
           });
}

void bind_options(nb::module_& module) {
  nb::class_<StoreOptions>(module, "StoreOptions")
      .def("__init__",
           [](StoreOptions* self, std::int64_t page_tokens, std::int64_t host_bytes,
              const nb::bytes& disk_path, std::int64_t disk_bytes, double put_timeout) {
             new (self) StoreOptions{.page_tokens = page_tokens,
                                     .host_bytes = host_bytes,
                                     .disk_path = from_python(disk_path),
                                     .disk_bytes = disk_bytes,
                                     .put_timeout = Seconds(put_timeout)};
           })
      .def("check",
           [](const StoreOptions& options) { detail::store::require_valid_options(options); })
      .def_ro("host_bytes", &StoreOptions::host_bytes);
  nb::class_<ClientOptions>(module, "ClientOptions")
      .def(
          "__init__",
          [](ClientOptions* self, const CopyPolicy& policy, std::optional<int> gpu, double timeout,
             std::optional<bool> pack) {
            new (self) ClientOptions{
                .policy = policy, .gpu = gpu, .timeout = Seconds(timeout), .pack = pack};
          },
          "policy"_a, "gpu"_a.none(), "timeout"_a, "pack"_a.none());
}

void bind_client(nb::module_& module) {
  nb::class_<Store>(module, "Store")
      .def(nb::init<const StoreOptions&, const ClientOptions&>(), WithoutGil())
      .def_static("connect",
                  [](const nb::bytes& address, const ClientOptions& options) {
                    const std::string path = from_python(address);
                    const GilRelease release;
                    return Store::connect(path, options);
                  })
      .def_prop_ro("page_tokens", &Store::page_tokens)
      .def(
          "stats", [](const Store& store) { return by_name(store.stats()); }, WithoutGil())
      .def("put",
           [](Store& store, const Span& span, const nb::list& list, std::uintptr_t stream) {
             const PageKeys keys = to_keys(list);
             const GilRelease release;
             return store.put(span, keys, to_stream(stream));
           })
      .def("peek",
           [](const Store& store, const std::vector<CacheSpec>& specs, const nb::list& list) {
             const PageKeys keys = to_keys(list);
             const GilRelease release;
             return store.peek(specs, keys);
           })
      .def(
          "lookup",
          [](Store& store, const std::vector<CacheSpec>& specs, const nb::list& list, double ttl,
             std::optional<double> timeout) {
            const PageKeys keys = to_keys(list);
            const GilRelease release;
            return from_hit(
                store.lookup(specs, keys, Seconds(ttl), std::optional<Seconds>(timeout)));
          },
          "specs"_a, "keys"_a, "ttl"_a, "timeout"_a.none())
      .def("usage", read_usage, WithoutGil())
      .def("events", read_events, "after"_a.none())
      .def(
          "release", [](Store& store, const HitTuple& hit) { store.release(to_hit(hit)); },
          WithoutGil())
      .def(
          "restore",
          [](Store& store, const HitTuple& hit, const Span& span, std::uintptr_t stream) {
            return store.restore(to_hit(hit), span, to_stream(stream));
          },
          WithoutGil())
      .def("purge", &Store::purge, WithoutGil())
      .def("flush", &Store::flush, WithoutGil())
      .def("close", &Store::close, WithoutGil());
}

struct Server {
  std::shared_ptr<StoreServer> running;
};

void bind_server(nb::module_& module) {
  nb::class_<Server>(module, "StoreServer")
      .def(
          "__init__",
          [](Server* self, const nb::bytes& address, StoreOptions options, nb::object cluster) {
            const std::string path = from_python(address);
            if (!cluster.is_none()) options.cluster = wrap_object_store(std::move(cluster));
            const GilRelease release;
            new (self) Server{std::make_shared<StoreServer>(path, options)};
          },
          "address"_a, "options"_a, "cluster"_a.none() = nb::none())
      .def("stats",
           [](const Server& server) {
             detail::require(server.running != nullptr, "the server is closed");
             return by_name(server.running->stats());
           })
      .def("close", [](Server& server) {
        auto last = std::move(server.running);
        const GilRelease release;
        last.reset();
      });
}

}  // namespace

void bind_store(nb::module_& module) {
  module.def("page_keys", make_keys);
  module.def("memory_limit",
             [](const nb::bytes& root) { return detail::memory_limit(from_python(root)); });
  bind_object_store(module);
  bind_spec(module);
  bind_options(module);
  bind_client(module);
  bind_server(module);
}

}  // namespace kvferry::python
