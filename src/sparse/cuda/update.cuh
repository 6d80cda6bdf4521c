// The kernels that write new tokens and invalidate seats.
#pragma once

#include "sparse/cuda/block.cuh"

namespace kvferry::detail::sparse {

constexpr std::uint32_t kUpdateThreads = 256;

/// Writes one new row to the host cache, and to the hot cache unless `rows.hot_row` is kNone.
template <typename Word>
__device__ __forceinline__ void write_words(const NewRows& plane, std::uint32_t new_row,
                                            Miss rows) {
  const Piece& piece = plane.target->piece;
  const AddressPair row = plane.target->locate(rows);
  for (std::uint32_t offset = threadIdx.x * std::uint32_t{sizeof(Word)};
       offset < piece.row_bytes.value; offset += kUpdateThreads * std::uint32_t{sizeof(Word)}) {
    const Word word = *reinterpret_cast<const Word*>(plane.data + new_row * plane.stride + offset);
    const AddressPair delta = PlanView::within_row(piece, offset);
    *reinterpret_cast<Word*>(row.source + delta.source) = word;
    if (rows.hot_row != kNone) *reinterpret_cast<Word*>(row.destination + delta.destination) = word;
  }
}

/// The grid has a block for each new row of each plane. `hot_row` is in shared memory.
__device__ __forceinline__ void write_through(const WriteCall& write, std::uint32_t& hot_row) {
  if (threadIdx.x == 0) hot_row = kNone;
  __syncthreads();
  await_earlier_kernels();
  const std::uint32_t new_row = blockIdx.x / write.plane_count;
  const std::uint32_t plane = blockIdx.x % write.plane_count;
  std::uint32_t token = new_row;
  const std::uint32_t request = write.next_n.split(token);
  const std::int64_t seat = write.seat(request);
  const std::uint32_t row = write.row(request, token);
  if (row == kNone || seat == -1) return;

  const std::uint32_t host_row = write.selection.host_row(write.block_table, request, row);
  if (write.exists(seat)) {
    const std::uint32_t* rows = write.lists(write.selection, seat).rows;
    std::uint32_t slot = kNone;
#pragma unroll 8
    for (std::uint32_t i = threadIdx.x; i < write.slots; i += kUpdateThreads) {
      if (rows[i] == row) slot = i;
    }
    if (slot != kNone) hot_row = static_cast<std::uint32_t>(seat) * write.slots + slot;
  }
  const bool taken = seat_taken_earlier(write, request, seat, kUpdateThreads);
  const bool seated = __syncthreads_or(static_cast<int>(taken)) == 0 && write.exists(seat);
  if (!seated || host_row == kNone) {
    if (threadIdx.x != 0 || plane != 0) return;
    count(write.counters->out_of_range, 1);
    // Empty the slot; otherwise it would keep the stale token that this write replaces.
    if (seated && hot_row != kNone)
      write.lists(write.selection, seat).rows[hot_row % write.slots] = kNone;
    return;
  }
  gpu::with_word(write.planes[plane].word_bytes, [&]<typename Word>(Word) {
    write_words<Word>(write.planes[plane], new_row, {.host_row = host_row, .hot_row = hot_row});
  });
}

/// The grid has `blocks` blocks. Each block takes one pair of request and selection at a time.
__device__ __forceinline__ void invalidate_seats(const InvalidateCall& call, std::uint32_t blocks) {
  await_earlier_kernels();
  const std::uint64_t tasks = std::uint64_t{call.requests} * call.selection_count;
  for (std::uint64_t task = blockIdx.x; task < tasks; task += blocks) {
    const auto request = static_cast<std::uint32_t>(task % call.requests);
    const std::int64_t seat = call.seat(request);
    if (!call.exists(seat)) {
      if (threadIdx.x == 0 && task == request && seat != -1) count(call.counters->out_of_range, 1);
      continue;
    }
    const SelectionState& selection = call.selections[task / call.requests];
    const std::uint32_t kept = call.rows_kept(selection, request);
    const SeatLists lists = call.lists(selection, seat);
#pragma unroll 4
    for (std::uint32_t i = threadIdx.x; i < call.pitch(); i += kUpdateThreads)
      InvalidateCall::apply(lists, i, kept);
  }
}

}  // namespace kvferry::detail::sparse
