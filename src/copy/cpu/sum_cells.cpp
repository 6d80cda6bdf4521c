#include "copy/cpu/sum_cells.hpp"

#include <array>
#include <cstring>
#include <tuple>

#include "copy/checksum.hpp"
#include "copy/cpu/piece_walker.hpp"

namespace kvferry::detail::cpu {
namespace {

std::uint64_t sum_run(const std::byte* data, std::uint64_t position, std::uint64_t bytes) {
  std::uint64_t sum = 0;
  for (std::uint64_t i = 0; i < bytes;) {
    if ((position + i) % checksum::kLineBytes != 0 || bytes - i < checksum::kLineBytes) {
      sum += checksum::of_bytes(position + i, std::to_integer<std::uint64_t>(data[i]));
      ++i;
      continue;
    }
    std::array<std::uint32_t, 4> lanes{};
    std::memcpy(lanes.data(), data + i, sizeof lanes);
    sum += checksum::of_line(position + i, lanes[0], lanes[1], lanes[2], lanes[3]);
    i += checksum::kLineBytes;
  }
  return sum;
}

}  // namespace

// The view has no linear buffer, so the linear side's addresses are positions in the linear order.
std::uint64_t sum_cells(const Plan& plan, Chunk chunk) {
  const PlanView view = plan.view();
  std::uint64_t sum = 0;
  view.for_each_piece(chunk, [&](const Piece& piece, std::uint32_t start, std::uint32_t stop) {
    const bool gather = piece.source.bases != 0;
    std::ignore = PieceWalker(view, piece, PieceWalker::kRowGroupBytes, false)
                      .for_each_run(start, stop, [&](StridedRuns runs) {
                        const std::byte* cells = gather ? runs.from : runs.to;
                        const std::int64_t stride = gather ? runs.from_stride : runs.to_stride;
                        const auto position =
                            reinterpret_cast<std::uintptr_t>(gather ? runs.to : runs.from);
                        for (std::size_t row = 0; row < runs.count; ++row) {
                          sum += sum_run(cells + static_cast<std::int64_t>(row) * stride,
                                         position + row * piece.row_bytes.value, runs.bytes);
                        }
                        return true;
                      });
  });
  return sum;
}

}  // namespace kvferry::detail::cpu
