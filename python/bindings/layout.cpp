// Binds Plane, Cache, Span and plan.
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "kvferry/cache.hpp"
#include "kvferry/plan.hpp"

namespace kvferry::python {
namespace {

using namespace nb::literals;
using Table = nb::ndarray<const std::int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Names = std::optional<std::vector<std::string>>;
using Layers = std::optional<std::vector<int>>;

Triple to_triple(const Heads& heads) { return {heads.start, heads.stop, heads.total}; }
BlockTable to_table(const Table& table) { return {table.data(), table.size()}; }

nb::list describe_planes(const Cache& cache) {
  nb::list planes;
  for (const PlaneSpec& spec : cache.spec().planes) {
    nb::dict plane;
    plane["name"] = spec.name;
    plane["dtype"] = spec.dtype.name;
    plane["item_bytes"] = spec.dtype.bytes;
    plane["format"] = spec.format;
    plane["row_shape"] = nb::tuple(nb::cast(spec.row_shape));
    plane["layers"] = nb::tuple(nb::cast(spec.layers));
    plane["heads"] = to_triple(spec.heads);
    plane["tokens_per_row"] = spec.tokens_per_row;
    plane["window"] = spec.window == 0 ? nb::none() : nb::cast(spec.window);
    plane["state"] = spec.state;
    plane["group"] = spec.group;
    plane["block_tokens"] = spec.block_tokens == 0 ? nb::none() : nb::cast(spec.block_tokens);
    planes.append(plane);
  }
  return planes;
}

void bind_plane(nb::module_& module) {
  module.def("shard_heads", [](std::int64_t total, std::int64_t size, std::int64_t rank) {
    return to_triple(Heads::shard(total, size, rank));
  });
  nb::class_<Plane>(module, "Plane")
      .def(nb::init<>())
      .def_rw("name", &Plane::name)
      .def_rw("layers", &Plane::layers)
      .def_rw("axes", &Plane::axes)
      .def_rw("replicated", &Plane::replicated)
      .def_rw("format", &Plane::format)
      .def_rw("tokens_per_row", &Plane::tokens_per_row)
      .def_rw("window", &Plane::window)
      .def_rw("state", &Plane::state)
      .def_rw("group", &Plane::group)
      .def_rw("block_tokens", &Plane::block_tokens)
      .def("set_heads",
           [](Plane& plane, std::int64_t start, std::int64_t stop, std::int64_t total) {
             plane.heads = {.start = start, .stop = stop, .total = total};
           });
}

void bind_cache(nb::module_& module) {
  nb::class_<Span>(module, "Span").def_prop_ro("bytes", &Span::bytes);
  nb::class_<Cache>(module, "Cache")
      .def("__init__",
           [](Cache* self, const std::vector<Plane>& planes, std::string model,
              const Triple& shard) {
             new (self) Cache(planes, {.model = std::move(model),
                                       .token_shard = std::make_from_tuple<TokenShard>(shard)});
           })
      .def_prop_ro("gpu",
                   [](const Cache& cache) {
                     return cache.device().is_gpu() ? std::optional(cache.device().index)
                                                    : std::nullopt;
                   })
      .def("describe_planes", describe_planes)
      .def(
          "span",
          [](const Cache& cache, const Table& blocks, std::int64_t start, std::int64_t stop,
             Names planes, Layers layers) {
            return cache.span(to_table(blocks), {.start = start, .stop = stop},
                              {.planes = std::move(planes), .layers = std::move(layers)});
          },
          "blocks"_a, "start"_a, "stop"_a, "planes"_a.none(), "layers"_a.none())
      .def(
          "span",
          [](const Cache& cache, const std::map<std::string, Table>& blocks, std::int64_t start,
             std::int64_t stop, Names planes, Layers layers) {
            std::map<std::string, BlockTable> tables;
            for (const auto& [group, table] : blocks) tables[group] = to_table(table);
            return cache.span(tables, {.start = start, .stop = stop},
                              {.planes = std::move(planes), .layers = std::move(layers)});
          },
          "blocks"_a, "start"_a, "stop"_a, "planes"_a.none(), "layers"_a.none());
}

}  // namespace

void bind_layout(nb::module_& module) {
  bind_plane(module);
  bind_cache(module);
  module.def("plan", [](const std::vector<Span>& sources, const Span& destination) {
    const PlanSummary summary = plan(sources, destination);
    return std::tuple(summary.source_bytes, summary.plan_bytes, summary.text);
  });
}

}  // namespace kvferry::python
