#include "sparse/hot_rows.hpp"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "copy/pinned_memory.hpp"
#include "layout/strides.hpp"
#include "runtime/gpu.hpp"
#include "runtime/require.hpp"

namespace kvferry::detail::sparse {
namespace {

constexpr std::int64_t kMaxNewRows = std::int64_t{1} << 26;
constexpr MatrixView kNoOutput{
    .data = nullptr, .item_bytes = 4, .rows = 0, .columns = 0, .row_stride = 0};

/// Divides one allocation into aligned arrays. With a null origin, it only measures their total
/// size.
class BumpAllocator {
 public:
  explicit BumpAllocator(std::byte* origin) : origin_(reinterpret_cast<std::uintptr_t>(origin)) {}

  template <typename T>
  T* take(std::size_t count) {
    const std::size_t start = std::exchange(used_, used_ + (count * sizeof(T) + 255) / 256 * 256);
    return reinterpret_cast<T*>(origin_ + start);
  }
  [[nodiscard]] std::size_t used() const { return used_; }

 private:
  std::uintptr_t origin_;
  std::size_t used_ = 0;
};

void choose_zones(FetchCall& fetch, const CopyTarget& target, std::uint64_t zone_bytes) {
  const PieceSide& host = target.piece.source;
  const std::uint64_t rows =
      std::uint64_t{fetch.selection.entries} * fetch.selection.rows_per_entry.value;
  const std::uint64_t bytes =
      rows / host.rows_per_block.value * static_cast<std::uint64_t>(std::abs(host.block_stride));
  fetch.zones = static_cast<std::uint32_t>(std::clamp<std::uint64_t>(
      bytes / zone_bytes, 1, std::min(kMaxZones, kMaxMissRanges / fetch.requests)));
  const auto rows_of_each = [&](std::uint64_t parts) {
    return Divider::by(
        static_cast<std::int64_t>(std::max<std::uint64_t>(1, (rows + parts - 1) / parts)));
  };
  fetch.zone_rows = rows_of_each(fetch.zones);
  fetch.bin_rows = rows_of_each(kSortBins);
}

/// Throws unless `array` holds contiguous rows of the plane's shape, in which neighbouring axes may
/// be flattened. Returns the number of elements in a row.
std::int64_t require_row_shape(const Array& array, const PlaneSpec& spec) {
  std::vector<std::int64_t> whole = spec.row_shape;
  whole.insert(whole.begin(), spec.heads.stop - spec.heads.start);
  std::vector<std::int64_t> inner{1};  // The element counts of the last 0, 1, 2, ... axes.
  for (std::size_t axis = whole.size(); axis-- > 0;) inner.push_back(inner.back() * whole[axis]);
  std::int64_t items = 1;
  bool fits = true;
  for (std::size_t axis = array.shape.size(); fits && axis-- > 1;) {
    require(array.strides.empty() || array.shape[axis] <= 1 || array.shape[0] == 0 ||
                array.strides[axis] == items,
            "each new row must be contiguous, in the order head, dim");
    items *= clamp(array.shape[axis], 0, inner.back() + 1);
    fits = std::ranges::binary_search(inner, items);
  }
  require(fits && items == inner.back(), "the new rows have shape ", PrintedShape{&array.shape},
          "; expected an axis that counts them, and each to be ", PrintedShape{&whole},
          " or that flattened");
  return items;
}

}  // namespace

HotRows::HotRows(CachePtr host, CachePtr hot, const HotCacheOptions& options, const Tuning& tuning)
    : host_(std::move(host)),
      hot_(std::move(hot)),
      pairing_(*host_, *hot_, options),
      next_n_(options.next_n),
      wanted_(static_cast<std::uint32_t>(options.k * options.next_n)),
      backend_(tuning.backend.value_or(cpu_backend())),
      zone_bytes_(tuning.zone_bytes) {
  call_base_.slots = static_cast<std::uint32_t>(options.slots);
  call_base_.seat_count = pairing_.seats;
  const Device device = hot_->device;
  std::optional<gpu::DeviceScope> scope;
  if (device.is_gpu()) {
    scope.emplace(device.index);
    require(!gpu::capturing(options.stream), "a graph cannot capture the making of a HotCache");
    require_pinned();
    if (!tuning.backend) backend_ = gpu_backend(device.index, call_base_.slots, wanted_);
  }
  allocate();
  invalidate({.start = 0, .stop = seats()}, 0, options.stream);
  if (device.is_gpu()) gpu::synchronize(options.stream);
}

void HotRows::require_pinned() const {
  PinnedMemory pinned;
  for (const auto& [id, layer] : pairing_.layers) {
    for (const Pairing::Part& part : layer.parts) {
      require(pinned.covers(*host_, part.host_plane, part.host_layer), "plane '",
              host_->spec.planes[part.host_plane].name, "': ", hot_->device, " cannot read layer ",
              id, " of the host cache; allocate all of it pinned, as with torch.empty(..., ",
              "pin_memory=True) or cudaHostAlloc, or pin it with cudaHostRegister");
    }
  }
}

void HotRows::allocate() {
  const std::size_t batch = std::min(seats(), kMaxBatch);
  SelectionState* selections = nullptr;
  CopyTarget* targets = nullptr;
  const auto lay_out = [&](std::byte* origin) {
    BumpAllocator allocator(origin);
    call_base_.counters = allocator.take<Counters>(1);
    selections_ = selections = allocator.take<SelectionState>(pairing_.selections.size());
    targets_ = targets = allocator.take<CopyTarget>(pairing_.targets.size());
    std::size_t first_target = 0;
    for (SelectionState& selection : pairing_.selections) {
      const std::size_t slots = std::size_t{seats()} * call_base_.pitch();
      selection.seats = {.rows = allocator.take<std::uint32_t>(slots),
                         .order = allocator.take<std::uint16_t>(slots)};
      selection.misses = allocator.take<Miss>(batch * wanted_);
      selection.miss_ranges =
          allocator.take<MissRange>(std::min<std::size_t>(batch * kMaxZones, kMaxMissRanges));
      selection.targets = reinterpret_cast<const CopyTarget*>(
          reinterpret_cast<std::uintptr_t>(targets) + first_target * sizeof(CopyTarget));
      first_target += selection.target_count;
    }
    return allocator.used();
  };
  const Device device = hot_->device;
  memory_ = Buffer(Memory::of(device), lay_out(nullptr));
  lay_out(memory_.data());
  const Counters zeros{};
  copy_and_wait(call_base_.counters, &zeros, sizeof zeros, device);
  copy_and_wait(selections, pairing_.selections.data(),
                pairing_.selections.size() * sizeof(SelectionState), device);
  copy_and_wait(targets, pairing_.targets.data(), pairing_.targets.size() * sizeof(CopyTarget),
                device);
}

template <typename Call>
void HotRows::run(void (*function)(const Call&, Device, Stream), const Call& call, Stream stream) {
  const std::scoped_lock lock(mutex_);
  function(call, hot_->device, stream);
}

const Pairing::Layer& HotRows::find(int layer) const {
  const auto found = pairing_.layers.find(layer);
  require(found != pairing_.layers.end(), "the hot cache has no layer ", layer);
  return found->second;
}

std::int64_t HotRows::describe(DecodeStep& step, const Pairing::Layer& layer, const Batch& batch,
                               std::int64_t rows, const char* name, const MatrixView& out) const {
  require(batch.lengths.item_bytes != 0 && batch.block_table.item_bytes != 0,
          "a batch needs lengths and a block_table");
  const std::int64_t requests = batch.lengths.rows;
  require(requests >= 0 && std::cmp_less_equal(requests, seats()), "the batch has ", requests,
          " requests, padding included, and the hot cache has room for ", seats());
  require_within(requests, 0, kMaxBatch, "the number of requests in a batch");
  validate(batch.lengths, "lengths", requests, "request", out);
  validate(batch.block_table, "block_table", requests, "request", out);
  validate(batch.seats, "seats", requests, "request", out);
  require(batch.lengths.columns == 1 && batch.seats.columns == 1, "lengths and seats are vectors");
  require_within(rows, 0, kMaxNewRows, "the number of rows in ", name);
  require(requests == 0 ? rows == 0 : rows % requests == 0, name, " has ", rows,
          " rows; expected equally many for each of the ", requests, " requests");
  static_cast<CallBase&>(step) = call_base_;
  step.requests = static_cast<std::uint32_t>(requests);
  step.seats = batch.seats;
  step.selection = pairing_.selections[layer.selection];
  step.lengths = batch.lengths;
  step.block_table = batch.block_table;
  if (rows > 0) step.next_n = Divider::by(rows / requests);
  return rows == 0 ? 0 : rows / requests;
}

void HotRows::fetch(int layer, const Integers& indices, const Batch& batch, std::int32_t* out,
                    std::int64_t out_stride) {
  const Pairing::Layer& paired = find(layer);
  require(paired.leader == layer, "layer ", layer, " shares the selection of layer ", paired.leader,
          ", whose fetch has brought its rows too; use the slots from that");
  require(indices.item_bytes != 0, "indices is absent");
  const MatrixView result{.data = out,
                          .item_bytes = sizeof *out,
                          .rows = indices.rows,
                          .columns = indices.columns,
                          .row_stride = out_stride == 0 ? indices.columns : out_stride};
  validate(result, "out");
  require(result.rows <= 1 || std::abs(result.row_stride) >= result.columns,
          "the rows of out overlap");
  const bool in_place =
      indices.data == out && indices.item_bytes == 4 && indices.row_stride == result.row_stride;
  validate(indices, "indices", indices.rows, "row", in_place ? kNoOutput : result);

  FetchCall call;
  const std::int64_t next_n = describe(call, paired, batch, indices.rows, "indices", result);
  require(next_n * indices.columns <= wanted_, "indices has ", next_n, " x ", indices.columns,
          " for each request, but the hot cache was made for k * next_n = ", wanted_);
  if (result.empty()) return;
  call.indices = indices;
  call.k = Divider::by(indices.columns);
  call.out = out;
  call.out_stride = result.row_stride;
  call.dense = indices.item_bytes == 4 && (next_n == 1 || (indices.row_stride == indices.columns &&
                                                           result.row_stride == indices.columns));
  choose_zones(call, pairing_.targets[paired.parts.front().target], zone_bytes_);
  run(backend_.fetch, call, batch.stream);
}

NewRows HotRows::describe(const Pairing::Part& part, const Array& array) const {
  const PlaneSpec& spec = host_->spec.planes[part.host_plane];
  const Piece& piece = pairing_.targets[part.target].piece;
  require(host_->unwritable[part.host_plane].empty(),
          "the host cache cannot be written: ", host_->unwritable[part.host_plane]);
  require(array.device == hot_->device, "the new rows are on ", array.device,
          ", but the hot cache is on ", hot_->device);
  require(array.dtype == spec.dtype, "the new rows are ", array.dtype.name, "; expected ",
          spec.dtype.name);
  require(array.strides.empty() || array.strides.size() == array.shape.size(), "the new rows have ",
          array.strides.size(), " strides for ", array.shape.size(), " axes");
  const std::int64_t items = require_row_shape(array, spec);
  const MatrixView matrix{
      .data = array.data,
      .item_bytes = 1,
      .rows = array.shape[0],
      .columns = piece.row_bytes.value,
      .row_stride = (array.strides.empty() ? items : array.strides[0]) * spec.dtype.bytes};
  validate(matrix, "the new rows");
  return {
      .target = targets_ + part.target,
      .data = static_cast<const std::byte*>(array.data),
      .stride = matrix.row_stride,
      .word_bytes = widest_word(piece.word_bytes | reinterpret_cast<std::uintptr_t>(array.data) |
                                static_cast<std::uint64_t>(matrix.row_stride))};
}

void HotRows::write(int layer, const std::map<std::string, Array>& rows, const Batch& batch) {
  const Pairing::Layer& paired = find(layer);
  WriteCall call;
  std::optional<std::int64_t> count;
  for (const Pairing::Part& part : paired.parts) {
    const std::string& name = host_->spec.planes[part.host_plane].name;
    const auto found = rows.find(name);
    require(found != rows.end(), "rows lacks plane '", name, "' of layer ", layer);
    const Array& array = found->second;
    name_plane_in_errors(name, [&] {
      require(!array.shape.empty(), "the new rows have no axes");
      require(count.value_or(array.shape[0]) == array.shape[0], "it has ", array.shape[0],
              " new rows, and the plane before it ", count.value_or(0));
      call.planes[call.plane_count++] = describe(part, array);
    });
    count = array.shape[0];
  }
  require(rows.size() == paired.parts.size(), "rows has ", rows.size(),
          " planes, and the hot cache has ", paired.parts.size(), " in layer ", layer);
  const std::int64_t tokens = describe(call, paired, batch, *count, "rows", kNoOutput);
  require(tokens <= next_n_, "rows has ", tokens,
          " tokens of each request, but the hot cache was made for next_n = ", next_n_);
  if (tokens > 0) run(backend_.write, call, batch.stream);
}

InvalidateCall HotRows::invalidation(std::int64_t requests) const {
  InvalidateCall call;
  static_cast<CallBase&>(call) = call_base_;
  call.requests = static_cast<std::uint32_t>(requests);
  call.selections = selections_;
  call.selection_count = static_cast<std::uint32_t>(pairing_.selections.size());
  return call;
}

void HotRows::invalidate(Range seats, std::int64_t start, Stream stream) {
  require(start >= 0, "start is ", start, "; expected a token position from 0");
  InvalidateCall call = invalidation(seats.size());
  call.first_seat = static_cast<std::uint32_t>(seats.start);
  call.start = start;
  run(backend_.invalidate, call, stream);
}

void HotRows::invalidate(const Integers& seats, const Integers& starts, Stream stream) {
  require(seats.item_bytes != 0, "seats is absent");
  require_within(seats.rows, 0, kMaxNewRows, "the length of seats");
  validate(seats, "seats", seats.rows, "request", kNoOutput);
  validate(starts, "start", seats.rows, "seat", kNoOutput);
  require(seats.columns == 1 && starts.columns == 1, "seats and start are vectors");
  InvalidateCall call = invalidation(seats.rows);
  call.seats = seats;
  call.starts = starts;
  if (seats.rows > 0) run(backend_.invalidate, call, stream);
}

HotStats HotRows::stats(Stream stream) {
  const Device device = hot_->device;
  Counters counters{};
  if (device.is_gpu()) {
    const gpu::DeviceScope scope(device.index);
    require(!gpu::capturing(stream), "a graph cannot capture the reading of stats");
    gpu::copy_async(&counters, call_base_.counters, sizeof counters, stream);
    gpu::synchronize(stream);
  } else {
    const std::scoped_lock lock(mutex_);
    counters = *call_base_.counters;
  }
  return {.hits = counters.hits,
          .misses = counters.misses,
          .out_of_range = counters.out_of_range,
          .bookkeeping_bytes = memory_.size()};
}

}  // namespace kvferry::detail::sparse
