#include "topk/problem.hpp"

#include <algorithm>
#include <cstdlib>
#include <limits>

#include "runtime/matrix_view.hpp"
#include "runtime/require.hpp"

namespace kvferry::detail::topk {
namespace {

constexpr std::int64_t kMaxInt32 = std::numeric_limits<std::int32_t>::max();

using detail::validate;

/// The options that map indices to other numbers. `unit` is the caller's word for a request.
void validate_mapping(const TopkOptions& options, std::int64_t requests, const char* unit,
                      const MatrixView& out) {
  const bool names_rows = options.table_rows.item_bytes != 0;
  if (options.block_table.item_bytes != 0) {
    require_within(options.block_tokens, 1, kMaxWidth, "block_tokens");
    require_within(options.block_table.rows, 0, kMaxRows, "the length of block_table");
    require(options.offsets.item_bytes == 0, "give block_table or offsets; not both");
  } else {
    require(options.block_tokens == 0, "block_tokens is ", options.block_tokens,
            ", but there is no block_table");
    require(!names_rows, "there are table_rows, but no block_table");
  }
  require(options.table_rows.columns == 1 && options.offsets.columns == 1,
          "table_rows and offsets have one column");
  validate(options.block_table, "block_table", names_rows ? options.block_table.rows : requests,
           unit, out);
  validate(options.table_rows, "table_rows", requests, unit, out);
  validate(options.offsets, "offsets", requests, unit, out);
}

void validate(const TopkOptions& options, const Scores& scores, const MatrixView& out) {
  const bool decode = options.lengths.item_bytes != 0;
  const bool prefill = options.starts.item_bytes != 0;
  require(prefill == (options.ends.item_bytes != 0), "starts and ends go together");
  require(!decode || !prefill, "lengths is for decode, and starts and ends for prefill; not both");
  require_within(options.next_n, 1, kMaxRows, "next_n");
  require(!prefill || options.next_n == 1, "next_n is ", options.next_n,
          ", but with starts and ends each row stands alone");
  require(scores.rows % options.next_n == 0, "scores has ", scores.rows,
          " rows; expected a multiple of next_n, which is ", options.next_n);
  require(decode || options.compress_ratio == 1, "compress_ratio is ", options.compress_ratio,
          ", but there are no lengths for it to divide");
  require_within(options.compress_ratio, 1, kMaxInt32 / std::max(1L, scores.width),
                 "compress_ratio");
  require(options.lengths.columns == 1 && options.starts.columns == 1 && options.ends.columns == 1,
          "lengths, starts and ends have one column");
  const std::int64_t requests = scores.rows / options.next_n;
  validate(options.lengths, "lengths", requests, "request", out);
  validate(options.starts, "starts", scores.rows, "row", out);
  validate(options.ends, "ends", scores.rows, "row", out);
  validate_mapping(options, requests, prefill ? "row" : "request", out);
}

}  // namespace

Problem Problem::of(const Scores& scores, std::int64_t k, std::int32_t* out,
                    const TopkOptions& options) {
  require_within(k, 1, kMaxTopk, "k");
  require_within(scores.rows, 0, kMaxRows, "the number of rows");
  require_within(scores.width, 0, kMaxWidth, "the width of scores");
  require(scores.type <= ScoreType::float16, "the type of scores is unknown");
  const MatrixView input{.data = scores.data,
                         .item_bytes = bytes_of(scores.type),
                         .rows = scores.rows,
                         .columns = scores.width,
                         .row_stride = scores.row_stride};
  const MatrixView result{.data = out,
                          .item_bytes = sizeof *out,
                          .rows = scores.rows,
                          .columns = k,
                          .row_stride = options.out_stride == 0 ? k : options.out_stride};
  validate(input, "scores");
  require_within(result.row_stride, k, kMaxStride, "the row stride of out");
  validate(result, "out");
  require_apart(input, "scores", result);
  validate(options, scores, result);
  return {.scores = scores.data,
          .row_stride = scores.row_stride,
          .out = out,
          .out_stride = result.row_stride,
          .rows = static_cast<std::uint32_t>(scores.rows),
          .width = static_cast<std::uint32_t>(scores.width),
          .k = static_cast<std::uint32_t>(k),
          .type = scores.type,
          .deterministic = options.deterministic,
          .has_extents = options.lengths.item_bytes != 0 || options.starts.item_bytes != 0,
          .maps_indices = options.block_table.item_bytes != 0 || options.offsets.item_bytes != 0,
          .next_n = Divider::by(options.next_n),
          .compress_ratio = Divider::by(options.compress_ratio),
          .block_tokens = Divider::by(std::max(1L, options.block_tokens)),
          .lengths = options.lengths,
          .starts = options.starts,
          .ends = options.ends,
          .block_table = options.block_table,
          .table_rows = options.table_rows,
          .offsets = options.offsets};
}

}  // namespace kvferry::detail::topk
