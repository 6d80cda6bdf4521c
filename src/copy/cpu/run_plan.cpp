#include "copy/cpu/run_plan.hpp"

#include <algorithm>
#include <cstdint>

#include "copy/cpu/strided.hpp"

namespace kvferry::detail::cpu {
namespace {

constexpr std::uint64_t kTaskBytes = 1U << 20U;
// A move larger than this would only push everything else out of the processor's caches.
constexpr std::uint64_t kBypassBytes = 8U << 20U;
// Rows are copied head by head, so a stretch must stay in the cache from one head to the next.
constexpr std::uint32_t kStretchBytes = 64U << 10U;

/// How many rows from `line` on are evenly spaced on both sides.
std::uint32_t even_rows(const Piece& piece, std::uint32_t line) {
  piece.rows.split(line);
  const std::uint32_t row = PlanView::global_row(piece, line);
  std::uint32_t count = piece.rows.value - line;
  const auto limit_to = [&](const Divider& unit, std::uint32_t position) {
    unit.split(position);
    count = std::min(count, unit.value - position);
  };
  limit_to(piece.run, piece.first_index + line);
  for (const Side* side : {&piece.source, &piece.destination}) {
    if (side->bases != 0) limit_to(side->rows_per_block, PlanView::local_row(*side, row));
  }
  return count;
}

/// Copies bytes [start, stop) of each of `rows` evenly spaced rows.
void copy_rows(const PlanView& plan, const Piece& piece, std::uint32_t line, std::uint32_t rows,
               std::uint32_t start, std::uint32_t stop, bool bypass_cache) {
  const auto row_stride = [&](const Side& side) {
    return side.bases == 0 ? std::int64_t{piece.row_bytes.value} : side.row_stride;
  };
  const AddressPair row = plan.locate(piece, line);
  const bool look_ahead = bypass_cache && line + rows < piece.row_bytes.quotient(piece.bytes);
  const std::uint64_t next = look_ahead ? plan.locate(piece, line + rows).source : row.source;
  const std::uint32_t run = piece.run_bytes();
  for (std::uint32_t offset = start, length = run - start % run; offset < stop;
       offset += length, length = run) {
    const AddressPair delta = PlanView::within_row(piece, offset);
    copy_strided({.to = reinterpret_cast<std::byte*>(row.destination + delta.destination),
                  .from = reinterpret_cast<const std::byte*>(row.source + delta.source),
                  .to_stride = row_stride(piece.destination),
                  .from_stride = row_stride(piece.source),
                  .bytes = std::min(length, stop - offset),
                  .count = rows,
                  .next = next + delta.source},
                 bypass_cache);
  }
}

void copy_piece(const PlanView& plan, const Piece& piece, std::uint32_t start, std::uint32_t stop,
                bool bypass_cache) {
  const std::uint32_t row_bytes = piece.row_bytes.value;
  const std::uint32_t most_rows = std::max(1U, kStretchBytes / row_bytes);
  while (start < stop) {
    std::uint32_t offset = start;
    const std::uint32_t line = piece.row_bytes.split(offset);
    const std::uint32_t length = std::min(row_bytes - offset, stop - start);
    const std::uint32_t rows =
        length < row_bytes
            ? 1
            : std::min({piece.row_bytes.quotient(stop - start), most_rows, even_rows(piece, line)});
    copy_rows(plan, piece, line, rows, offset, offset + length, bypass_cache);
    start += rows * length;
  }
}

}  // namespace

std::size_t PlanBatch::prepare(const Plan& plan, Chunk chunk, std::byte* packed) {
  view_ = plan.view(chunk, packed);
  chunk_ = chunk;
  bypass_cache_ = plan.packed_bytes() > kBypassBytes;
  return (chunk.size() + kTaskBytes - 1) / kTaskBytes;
}

void PlanBatch::run(std::size_t task) noexcept {
  const std::uint64_t start = chunk_.start + task * kTaskBytes;
  view_.for_each_piece({.start = start, .stop = std::min(chunk_.stop, start + kTaskBytes)},
                       [&](const Piece& piece, std::uint32_t from, std::uint32_t to) {
                         // Packed bytes are read again at once, so they should stay in the cache.
                         copy_piece(view_, piece, from, to,
                                    bypass_cache_ && piece.destination.bases != 0);
                       });
  publish_stores();
}

void run_plan(const Plan& plan, Chunk chunk, std::byte* packed) {
  PlanBatch batch;
  const std::size_t tasks = batch.prepare(plan, chunk, packed);
  if (tasks == 1) {
    batch.run(0);  // Small copies never start the pool.
  } else if (tasks > 1) {
    ThreadPool::shared().run(batch, tasks);
  }
}

}  // namespace kvferry::detail::cpu
