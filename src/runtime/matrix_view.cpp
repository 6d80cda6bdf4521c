#include "runtime/matrix_view.hpp"

#include "runtime/require.hpp"

namespace kvferry::detail {
namespace {

constexpr std::int64_t kMaxColumns = std::int64_t{1} << 30;

}  // namespace

void validate(const MatrixView& matrix, const char* name) {
  if (matrix.empty()) return;
  require_within(matrix.row_stride, -kMaxStride, kMaxStride, "the row stride of ", name);
  require(matrix.data != nullptr, name, " is null");
  require(matrix.origin() % matrix.item_bytes == 0, name, " is not aligned to its ",
          matrix.item_bytes, " B elements");
}

void require_apart(const MatrixView& input, const char* name, const MatrixView& out) {
  if (input.empty() || input.stop() <= out.start() || out.stop() <= input.start()) return;
  const std::int64_t pitch = out.pitch();
  const std::int64_t gap = ((out.origin() - input.origin()) % pitch + pitch) % pitch;
  require(input.pitch() == pitch && gap >= input.columns * input.item_bytes &&
              gap + out.columns * out.item_bytes <= pitch,
          "out overlaps ", name);
}

void validate(const Integers& array, const char* name, std::int64_t rows, const char* unit,
              const MatrixView& out) {
  if (array.item_bytes == 0) return;
  require(array.item_bytes == 4 || array.item_bytes == 8, name, " has elements of ",
          array.item_bytes, " B; expected 4 or 8");
  require(array.rows == rows, "the length of ", name, " is ", array.rows, "; expected ", rows,
          ", one for each ", unit);
  require_within(array.columns, 0, kMaxColumns, "the width of ", name);
  const MatrixView matrix{.data = array.data,
                          .item_bytes = array.item_bytes,
                          .rows = rows,
                          .columns = array.columns,
                          .row_stride = array.row_stride};
  validate(matrix, name);
  require_apart(matrix, name, out);
}

}  // namespace kvferry::detail
