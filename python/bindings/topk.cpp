// Binds topk and Domains. Unlike the other bindings, topk checks its arguments' types in C++,
// because a whole call takes only microseconds.
#include "kvferry/topk.hpp"

#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>

#include "operands.hpp"
#include "runtime/require.hpp"

namespace kvferry::python {
namespace {

using detail::require;

Scores to_scores(const Borrowed& array) {
  constexpr std::array<std::string_view, 3> kNames{"float32", "bfloat16", "float16"};
  const auto* found = std::ranges::find(kNames, array.dtype.name);
  require(found != kNames.end(), "scores is ", array.dtype.name,
          "; expected float32, bfloat16 or float16");
  return {.data = array.data,
          .type = static_cast<ScoreType>(found - kNames.begin()),
          .rows = array.rows,
          .width = array.columns,
          .row_stride = array.row_stride,
          .device = array.device};
}

/// `allocate(scores, gpu, rows, k, stream)` makes the result if `out` is None.
nb::object select(nb::handle scores_array, nb::handle k_value, nb::handle lengths,
                  nb::handle next_n, nb::handle compress_ratio, nb::handle starts, nb::handle ends,
                  nb::handle block_table, nb::handle block_tokens, nb::handle table_rows,
                  nb::handle offsets, bool deterministic, nb::object out, const Domains* domains,
                  nb::handle stream, nb::handle allocate) {
  const Borrowed input(scores_array, "scores", 2);
  const Scores scores = to_scores(input);
  const std::int64_t k = to_integer(k_value, "k");
  detail::require_within(k, 1, kMaxTopk, "k");
  Operands operands(scores.device, "scores");
  TopkOptions options{
      .lengths = operands.integers(lengths, "lengths", 1),
      .next_n = to_integer(next_n, "next_n"),
      .compress_ratio = to_integer(compress_ratio, "compress_ratio"),
      .starts = operands.integers(starts, "starts", 1),
      .ends = operands.integers(ends, "ends", 1),
      .block_table = operands.integers(block_table, "block_table", 2),
      .block_tokens = block_tokens.is_none() ? 0 : to_integer(block_tokens, "block_tokens"),
      .table_rows = operands.integers(table_rows, "table_rows", 1),
      .offsets = operands.integers(offsets, "offsets", 1),
      .deterministic = deterministic,
      .domains = domains,
      .stream =
          stream.is_none() ? input.current_stream() : to_stream(nb::cast<std::uintptr_t>(stream))};
  require(block_table.is_none() || !block_tokens.is_none(), "block_table needs block_tokens");
  if (out.is_none()) {
    out = allocate(scores_array, scores.device.is_gpu() ? scores.device.index : -1, scores.rows, k,
                   stream);
  }
  const Borrowed& result = operands.result(out, scores.rows, k);
  options.out_stride = result.row_stride;
  {
    const GilRelease release;
    topk(scores, k, static_cast<std::int32_t*>(result.data), options);
  }
  return out;
}

}  // namespace

void bind_topk(nb::module_& module) {
  nb::class_<Domains>(module, "Domains")
      .def("__init__",
           [](Domains* self, int gpu, int count, bool balanced, std::int64_t min_scores,
              std::uintptr_t stream) {
             new (self) Domains({.gpu = gpu,
                                 .count = count,
                                 .balanced = balanced,
                                 .min_scores = min_scores,
                                 .stream = to_stream(stream)});
           })
      .def("sm_counts", &Domains::sm_counts);
  module.attr("MIN_SHARDED_SCORES") = DomainOptions{}.min_scores;
  const auto any = nb::arg().none();
  module.def("topk", select, any, any, any, any, any, any, any, any, any, any, any, any, any, any,
             any, any);
}

}  // namespace kvferry::python
