// Binds HotCache.
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "kvferry/hot_cache.hpp"
#include "operands.hpp"
#include "runtime/require.hpp"

namespace kvferry::python {
namespace {

struct BoundHotCache {
  HotCache cache;
  Device device;

  [[nodiscard]] Operands operands() const { return {device, "the hot cache"}; }
};

/// `batch` holds lengths, block_table, seats and the stream's handle.
Batch to_batch(Operands& operands, const nb::tuple& batch) {
  return {.lengths = operands.integers(batch[0], "lengths", 1),
          .block_table = operands.integers(batch[1], "block_table", 2),
          .seats = operands.integers(batch[2], "seats", 1),
          .stream = to_stream(nb::cast<std::uintptr_t>(batch[3]))};
}

/// `allocate(rows, columns)` makes the result if `out` is None.
nb::object fetch_rows(const BoundHotCache& self, int layer, nb::handle indices_array,
                      const nb::tuple& batch_arrays, nb::object out, nb::handle allocate) {
  Operands operands = self.operands();
  const Integers indices = operands.integers(indices_array, "indices", 2);
  detail::require(indices.item_bytes != 0, "indices is None; expected a matrix");
  const Batch batch = to_batch(operands, batch_arrays);
  if (out.is_none()) out = allocate(indices.rows, indices.columns);
  const Borrowed& result = operands.result(out, indices.rows, indices.columns);
  {
    const GilRelease release;
    self.cache.fetch(layer, indices, batch, static_cast<std::int32_t*>(result.data),
                     result.row_stride);
  }
  return out;
}

void write_rows(const BoundHotCache& self, int layer, const std::map<std::string, Array>& rows,
                const nb::tuple& batch_arrays) {
  Operands operands = self.operands();
  const Batch batch = to_batch(operands, batch_arrays);
  const GilRelease release;
  self.cache.write(layer, rows, batch);
}

void invalidate_seats(const BoundHotCache& self, nb::handle seats_array, nb::handle starts_array,
                      std::uintptr_t stream) {
  Operands operands = self.operands();
  const Integers seats = operands.integers(seats_array, "seats", 1);
  const Integers starts = operands.integers(starts_array, "start", 1);
  const GilRelease release;
  self.cache.invalidate(seats, starts, to_stream(stream));
}

}  // namespace

void bind_sparse(nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<BoundHotCache>(module, "HotCache")
      .def(
          "__init__",
          [](BoundHotCache* self, const Cache& host, const Cache& hot, std::int64_t slots,
             std::int64_t k, std::int64_t next_n, std::vector<std::vector<int>> shared,
             std::uintptr_t stream) {
            const HotCacheOptions options{.slots = slots,
                                          .k = k,
                                          .next_n = next_n,
                                          .shared = std::move(shared),
                                          .stream = to_stream(stream)};
            new (self) BoundHotCache{.cache = {host, hot, options}, .device = hot.device()};
          },
          WithoutGil())
      .def_prop_ro("seats", [](const BoundHotCache& self) { return self.cache.seats(); })
      .def("fetch", fetch_rows, any, any, any, any, any)
      .def("write", write_rows)
      .def("invalidate_seats", invalidate_seats, any, any, any)
      .def(
          "invalidate_seat",
          [](const BoundHotCache& self, std::int64_t seat, std::int64_t start,
             std::uintptr_t stream) { self.cache.invalidate(seat, start, to_stream(stream)); },
          WithoutGil())
      .def(
          "stats",
          [](const BoundHotCache& self, std::uintptr_t stream) {
            const HotStats stats = self.cache.stats(to_stream(stream));
            return NamedCounts{{"hits", stats.hits},
                               {"misses", stats.misses},
                               {"out_of_range", stats.out_of_range},
                               {"bookkeeping_bytes", stats.bookkeeping_bytes}};
          },
          WithoutGil());
}

}  // namespace kvferry::python
