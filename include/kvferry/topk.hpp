// Exact top-k over the rows of a score matrix.
#pragma once

#include <cstdint>

#include "kvferry/device.hpp"
#include "kvferry/domains.hpp"
#include "kvferry/export.hpp"
#include "kvferry/integers.hpp"

namespace kvferry {

constexpr std::int64_t kMaxTopk = 4096;

enum class ScoreType : std::uint8_t { float32, bfloat16, float16 };

/// A `[rows, width]` matrix whose rows are contiguous.
struct Scores {
  const void* data = nullptr;
  ScoreType type = ScoreType::float32;
  std::int64_t rows = 0;
  std::int64_t width = 0;
  std::int64_t row_stride = width;  ///< In elements.
  Device device{};
};

/// docs/topk.md explains each field.
struct TopkOptions {
  Integers lengths{};  ///< One for each request.
  std::int64_t next_n = 1;
  std::int64_t compress_ratio = 1;
  Integers starts{};  ///< With `ends`, one for each row; replaces `lengths`.
  Integers ends{};
  Integers block_table{};  ///< A row for each request, unless there are `table_rows`.
  std::int64_t block_tokens = 0;
  Integers table_rows{};  ///< One for each request.
  Integers offsets{};     ///< One for each request; replaces `block_table`.
  bool deterministic = false;
  std::int64_t out_stride = 0;  ///< The row stride of the result; 0 means k.
  const Domains* domains = nullptr;
  Stream stream{};
};

/// Writes the indices of each row's `k` largest scores to `out`, which is `[rows, k]` and on the
/// scores' device. Thread-safe.
///
/// On the CPU, the call is complete on return. On a GPU, the call is enqueued on `options.stream`,
/// where a graph can capture it; all arrays must stay alive until the stream has run the call.
KVFERRY_API void topk(const Scores& scores, std::int64_t k, std::int32_t* out,
                      const TopkOptions& options = {});

}  // namespace kvferry
