#include "support/decoding.hpp"

#include <algorithm>
#include <cstring>
#include <map>
#include <numeric>
#include <set>
#include <stdexcept>
#include <vector>

#include "layout/span_data.hpp"
#include "runtime/gpu.hpp"
#include "runtime/require.hpp"
#include "support/mirrored_cache.hpp"
#include "support/random.hpp"

namespace kvferry::test {
namespace {

using detail::Buffer;
using detail::Memory;
using Bytes = std::vector<std::byte>;
using Numbers = std::vector<std::int64_t>;

template <typename... Parts>
void expect(bool holds, const Parts&... parts) {
  if (!holds) throw std::logic_error(detail::concat(parts...));
}

constexpr std::int32_t kUntouched = -77;

/// Runs random decode steps on a hot cache, and checks every call against a simple model.
class DecodingOracle {
 public:
  DecodingOracle(const DecodingCase& test_case, Device device,
                 std::optional<detail::sparse::Backend> backend)
      : case_(test_case),
        device_(device),
        random_(test_case.seed),
        tokens_per_row_(random_.among({1, 1, 4})),
        entry_rows_(random_.among({4, 8, 12})),
        columns_((3 * test_case.slots + entry_rows_ - 1) / entry_rows_),
        shard_(random_.one_in(4) ? TokenShard{.rank = 1, .size = 3, .run = 2 * tokens_per_row_}
                                 : TokenShard{}),
        window_(random_.one_in(3) ? std::optional(random_.between(1, 2 * test_case.slots))
                                  : std::nullopt),
        shapes_(choose_shapes()),
        host_(shapes_, test_case.seats * columns_ * entry_rows_,
              {.kind = device.is_gpu() ? Memory::Kind::pinned : Memory::Kind::host}, random_),
        hot_(shapes_, test_case.seats * test_case.slots, Memory::of(device), random_),
        sharing_(random_.one_in(2) ? std::vector<std::vector<int>>{{0, 2}, {1}}
                                   : std::vector<std::vector<int>>{{0}, {1}, {2}}),
        rows_(host_.describe({.replicated = true,
                              .tokens_per_row = tokens_per_row_,
                              .window = window_,
                              .block_tokens = entry_rows_ * tokens_per_row_},
                             shard_),
              hot_.describe({.replicated = true}, {}),
              {.slots = test_case.slots,
               .k = test_case.k,
               .next_n = test_case.next_n,
               .shared = sharing_},
              {.backend = backend, .zone_bytes = random_.one_in(3) ? 1U << 30U : 512U}),
        table_(static_cast<std::size_t>(test_case.seats * columns_)),
        lengths_(static_cast<std::size_t>(test_case.seats)) {
    std::iota(table_.begin(), table_.end(), 0);
    random_.shuffle(table_);
    for (std::int64_t token = 0; std::ssize(last_tokens_) < columns_ * entry_rows_ + 4; ++token) {
      if ((token + 1) % tokens_per_row_ == 0 && token / shard_.run % shard_.size == shard_.rank)
        last_tokens_.push_back(token);
    }
    for (std::int64_t seat = 0; seat < test_case.seats; ++seat) {
      if (random_.one_in(3))
        nth(table_, seat * columns_ + random_.between(0, columns_ - 1)) =
            random_.among({-1, 1LL << 30U});
      nth(lengths_, seat) = random_.between(0, last_tokens_.back());
    }
  }

  void step() {
    inputs_.clear();
    choose_batch();
    for (const std::vector<int>& layers : sharing_) {
      // A layer that shares another's selection writes its new rows only after the fetch.
      write(layers[0]);
      fetch(layers);
      for (const int layer : std::span(layers).subspan(1)) write(layer);
    }
    const std::int64_t seat = random_.between(0, case_.seats - 1);
    if (random_.one_in(3)) nth(lengths_, seat) -= std::min(nth(lengths_, seat), next_n_);
    if (random_.one_in(4)) replace(seat);
  }

 private:
  /// What a slot holds.
  struct SlotState {
    std::int64_t row = -1;
    int used = 0;
  };

  std::vector<RowShape> choose_shapes() {
    std::vector<RowShape> shapes;
    const bool small = case_.slots * case_.seats > 1000;
    for (std::int64_t i = random_.between(1, small ? 1 : 3); i > 0; --i) {
      shapes.push_back(
          {.name = detail::concat("plane", i),
           .item = random_.among({1, 2, 4}),
           .heads = random_.among({1, 1, 2}),
           .dim = small ? random_.among({3, 16}) : random_.among({1, 7, 16, 164, 656})});
    }
    return shapes;
  }

  /// Copies `bytes` to the device. The copy lives until the next step.
  void* place(std::span<const std::byte> bytes) {
    const Buffer& buffer = inputs_.emplace_back(Memory::of(device_), bytes.size());
    detail::copy_and_wait(buffer.data(), bytes.data(), bytes.size(), device_);
    return buffer.data();
  }

  Integers place(const Numbers& numbers, std::int64_t columns = 1) {
    const std::int64_t rows = std::ssize(numbers) / columns;
    const auto is_wide = [](std::int64_t number) { return !std::in_range<std::int32_t>(number); };
    if (random_.one_in(3) || std::ranges::any_of(numbers, is_wide))
      return {static_cast<std::int64_t*>(place(std::as_bytes(std::span(numbers)))), rows, columns};
    const std::vector<std::int32_t> narrow(numbers.begin(), numbers.end());
    return {static_cast<std::int32_t*>(place(std::as_bytes(std::span(narrow)))), rows, columns};
  }

  [[nodiscard]] bool exists(std::int64_t seat) const { return seat >= 0 && seat < case_.seats; }
  [[nodiscard]] std::int64_t rows_of(std::int64_t tokens) const {
    return std::ranges::lower_bound(last_tokens_, tokens) - last_tokens_.begin();
  }

  /// Whether the step's first token no longer attends to any token of `row`.
  bool has_left_window(std::int64_t request, std::int64_t row) {
    const std::int64_t first_token = nth(batch_lengths_, request) - next_n_;
    return window_ && first_token - nth(last_tokens_, row) >= *window_;
  }

  /// The host cache's row for a seat's `row`, or -1 if the block table has no valid entry for it.
  std::int64_t host_row(std::int64_t seat, std::int64_t row) {
    if (row / entry_rows_ >= columns_) return -1;
    const std::int64_t id = nth(table_, seat * columns_ + row / entry_rows_);
    return id < 0 || id >= std::ssize(table_) ? -1 : id * entry_rows_ + row % entry_rows_;
  }

  std::vector<SlotState>& slots(int layer, std::int64_t seat) {
    const auto has = [&](const auto& layers) { return std::ranges::count(layers, layer) > 0; };
    std::vector<SlotState>& seat_slots =
        slot_states_[{std::ranges::find_if(sharing_, has)->front(), seat}];
    seat_slots.resize(static_cast<std::size_t>(case_.slots));
    return seat_slots;
  }

  template <typename Visit>
  void for_each_cell(const Visit& visit) const {
    for (std::size_t plane = 0; plane < shapes_.size(); ++plane) {
      for (std::int64_t head = 0; head < shapes_[plane].heads; ++head) visit(plane, head);
    }
  }

  void choose_batch() {
    next_n_ = random_.one_in(4) ? random_.between(1, case_.next_n) : case_.next_n;
    seats_.resize(static_cast<std::size_t>(case_.seats));
    std::iota(seats_.begin(), seats_.end(), 0);
    const bool named = !random_.one_in(4);
    if (named) random_.shuffle(seats_);
    seats_.resize(static_cast<std::size_t>(random_.between(case_.seats / 2 + 1, case_.seats)));
    batch_lengths_.clear();
    served_.clear();
    Numbers table;
    std::set<std::int64_t> taken;
    for (std::int64_t& seat : seats_) {
      if (named && random_.one_in(8)) seat = random_.among({-1, -7, rows_.seats(), seats_[0]});
      const bool padding = random_.one_in(10);
      const bool served =
          served_.emplace_back(exists(seat) && !padding && taken.insert(seat).second) != 0;
      const std::int64_t table_seat = exists(seat) ? seat : 0;
      if (served)
        nth(lengths_, table_seat) =
            std::min(nth(lengths_, table_seat) + next_n_, last_tokens_.back());
      batch_lengths_.push_back(padding ? random_.among({0, -3}) : nth(lengths_, table_seat));
      table.insert(table.end(), table_.begin() + table_seat * columns_,
                   table_.begin() + (table_seat + 1) * columns_);
    }
    batch_ = {.lengths = place(batch_lengths_),
              .block_table = place(table, columns_),
              .seats = named ? place(seats_) : Integers{}};
  }

  void write(int layer) {
    const std::int64_t lines = std::ssize(seats_) * next_n_;
    std::map<std::string, Array> arrays;
    std::vector<Bytes> fresh;
    Numbers strides;
    for (const RowShape& shape : shapes_) {
      const std::int64_t stride = shape.heads * shape.dim + random_.among({0, 0, 1});
      randomize(fresh.emplace_back(lines * stride * shape.item), random_);
      strides.push_back(stride * shape.item);
      arrays[shape.name] = {.data = place(fresh.back()),
                            .dtype = shape.dtype(),
                            .shape = {lines, shape.heads, shape.dim},
                            .strides = {stride, shape.dim, 1},
                            .device = device_};
    }
    Batch batch = batch_;
    const bool lost = random_.one_in(8);  // Occasionally, pass a table with no valid blocks.
    if (lost) batch.block_table = place(Numbers(seats_.size(), -1));
    rows_.write(layer, arrays, batch);
    for (std::int64_t line = 0; line < lines; ++line) {
      const std::int64_t request = line / next_n_;
      const std::int64_t token = nth(batch_lengths_, request) - next_n_ + line % next_n_;
      const std::int64_t seat = nth(seats_, request);
      if (!std::ranges::binary_search(last_tokens_, token) || seat == -1) continue;
      const std::int64_t row = rows_of(token);
      std::vector<SlotState>& seat_slots = slots(layer, seat);
      const std::int64_t slot =
          std::ranges::find(seat_slots, row, &SlotState::row) - seat_slots.begin();
      if (nth(served_, request) == 0 || lost || host_row(seat, row) < 0) {
        ++counts_.out_of_range;
        if (nth(served_, request) != 0 && slot < case_.slots) nth(seat_slots, slot) = {};
        continue;
      }
      for_each_cell([&](std::size_t plane, std::int64_t head) {
        const std::span<std::byte> to = host_.cell(plane, layer, host_row(seat, row), head);
        std::memcpy(to.data(), &nth(fresh[plane], line * strides[plane] + head * std::ssize(to)),
                    to.size());
        if (slot < case_.slots)
          std::ranges::copy(to, hot_.cell(plane, layer, seat * case_.slots + slot, head).begin());
      });
    }
    check("a write");
  }

  /// Often draws from the same few rows, so that there are duplicates and hits.
  Numbers choose_indices(std::int64_t k) {
    Numbers indices;
    for (const std::int64_t length : batch_lengths_) {
      const std::int64_t rows = rows_of(length);
      const std::int64_t reach = random_.among({k / 2 + 1, case_.slots, rows + 1});
      const bool all_distinct = random_.one_in(4);
      for (std::int64_t i = 0; i < next_n_ * k; ++i) {
        if (all_distinct) {
          indices.push_back(rows - 1 - (i + reach) % std::max<std::int64_t>(1, rows));
        } else if (random_.one_in(10)) {
          indices.push_back(random_.among({-1, -1, -2, rows, INT32_MAX, INT32_MIN}));
        } else {
          indices.push_back(rows - random_.between(1, reach));
        }
      }
    }
    if (!indices.empty() && random_.one_in(6))
      indices.back() = random_.among({1LL << 32U, (1LL << 32U) - 1, -(1LL << 32U)});
    return indices;
  }

  /// Follows each row of `k` numbers by `gap` further ones.
  static Numbers spread(const Numbers& numbers, std::int64_t k, std::int64_t gap) {
    Numbers spaced;
    for (const std::int64_t number : numbers) {
      spaced.push_back(number);
      if (std::ssize(spaced) % (k + gap) == k)
        spaced.insert(spaced.end(), static_cast<std::size_t>(gap), kUntouched);
    }
    return spaced;
  }

  void fetch(const std::vector<int>& layers) {
    const std::int64_t k = random_.one_in(4) ? random_.between(1, case_.k) : case_.k;
    const Numbers indices = choose_indices(k);
    const std::int64_t gap = random_.one_in(4) ? 3 : 0;
    Integers placed = place(spread(indices, k, gap), k + gap);
    placed.columns = k;
    std::vector<std::int32_t> results(static_cast<std::size_t>(placed.rows * (k + gap)),
                                      kUntouched);
    auto* out = static_cast<std::int32_t*>(placed.item_bytes == 4 && random_.one_in(2)
                                               ? const_cast<void*>(placed.data)
                                               : place(std::as_bytes(std::span(results))));
    rows_.fetch(layers[0], placed, batch_, out, gap == 0 ? 0 : k + gap);
    detail::copy_and_wait(results.data(), out, results.size() * sizeof *out, device_);
    const auto gaps = std::erase(results, kUntouched);
    expect(std::cmp_equal(gaps, placed.rows * gap), "a fetch has not written just its rows");
    ++clock_;
    for (std::int64_t request = 0; request < std::ssize(seats_); ++request) {
      const std::int64_t seat = nth(seats_, request);
      const std::int64_t rows =
          nth(served_, request) != 0 ? rows_of(nth(batch_lengths_, request)) : 0;
      const bool padding = seat == -1 || nth(batch_lengths_, request) <= 0;
      std::map<std::int64_t, std::int64_t> slot_of;
      for (std::int64_t i = request * next_n_ * k; i < (request + 1) * next_n_ * k; ++i) {
        const std::int64_t row = indices[static_cast<std::size_t>(i)];
        if (row < 0 || row >= rows || has_left_window(request, row) || host_row(seat, row) < 0) {
          expect(nth(results, i) == -1, "index ", row, " has slot ", nth(results, i));
          counts_.out_of_range += row == -1 || padding ? 0 : 1;
          continue;
        }
        const std::int64_t slot = nth(results, i) - seat * case_.slots;
        expect(slot >= 0 && slot < case_.slots, "row ", row, " is not in its seat");
        expect(slot_of.emplace(row, slot).first->second == slot, "row ", row, " has two slots");
      }
      if (!slot_of.empty()) take_slots(layers, seat, slot_of);
    }
    check("a fetch");
  }

  void take_slots(const std::vector<int>& layers, std::int64_t seat,
                  const std::map<std::int64_t, std::int64_t>& slot_of) {
    std::vector<SlotState>& seat_slots = slots(layers[0], seat);
    for (std::int64_t slot = 0; slot < case_.slots; ++slot) {
      const auto wanted = slot_of.find(nth(seat_slots, slot).row);
      expect(wanted == slot_of.end() || wanted->second == slot, "a present row has moved");
    }
    int newest_victim = 0;
    for (const auto& [row, slot] : slot_of) {
      const SlotState before = std::exchange(nth(seat_slots, slot), {.row = row, .used = clock_});
      expect(before.used != clock_, "two rows have slot ", slot);
      ++(before.row == row ? counts_.hits : counts_.misses);
      if (before.row == row) continue;
      newest_victim = std::max(newest_victim, before.used);
      const std::int64_t from = host_row(seat, row);
      const std::int64_t to = seat * case_.slots + slot;
      for (const int layer : layers) {
        for_each_cell([&](std::size_t plane, std::int64_t head) {
          std::ranges::copy(host_.cell(plane, layer, from, head),
                            hot_.cell(plane, layer, to, head).begin());
        });
      }
    }
    expect(std::ranges::min(seat_slots, {}, &SlotState::used).used >= newest_victim,
           "a row was evicted before an older one, or while a slot was empty");
  }

  /// Changes a request's host rows without the hot cache, as a transfer would, and then
  /// invalidates.
  void replace(std::int64_t seat) {
    const std::int64_t start = random_.one_in(2) ? 0 : random_.between(0, nth(lengths_, seat));
    for (int layer = 0; layer < kLayers; ++layer) {
      for (std::int64_t row = rows_of(start); row < columns_ * entry_rows_; ++row) {
        if (host_row(seat, row) < 0) continue;
        for_each_cell([&](std::size_t plane, std::int64_t head) {
          randomize(host_.cell(plane, layer, host_row(seat, row), head), random_);
        });
      }
      for (SlotState& slot_state : slots(layer, seat)) {
        if (slot_state.row >= rows_of(start)) slot_state = {};
      }
    }
    host_.upload();
    nth(lengths_, seat) = random_.between(start, last_tokens_.back());
    if (random_.one_in(2)) {
      rows_.invalidate({.start = seat, .stop = seat + 1}, start, {});
    } else {
      const Integers starts = start == 0 ? Integers{} : place({0, start, 0});
      rows_.invalidate(place({-1, seat, rows_.seats()}), starts, {});
      ++counts_.out_of_range;
    }
    check("an invalidation");
  }

  void check(const char* call) {
    const HotStats stats = rows_.stats({});
    expect(stats.hits == counts_.hits && stats.misses == counts_.misses &&
               stats.out_of_range == counts_.out_of_range,
           "after ", call, " the counters are ", stats.hits, ", ", stats.misses, " and ",
           stats.out_of_range, "; expected ", counts_.hits, ", ", counts_.misses, " and ",
           counts_.out_of_range);
    expect(host_.as_expected(), "after ", call, " the host cache has wrong bytes");
    expect(hot_.as_expected(), "after ", call, " the hot cache has wrong bytes");
  }

  DecodingCase case_;
  Device device_;
  Random random_;
  std::int64_t tokens_per_row_;
  std::int64_t entry_rows_;
  std::int64_t columns_;
  TokenShard shard_;
  std::optional<std::int64_t> window_;
  std::vector<RowShape> shapes_;
  MirroredCache host_;
  MirroredCache hot_;
  std::vector<std::vector<int>> sharing_;
  detail::sparse::HotRows rows_;

  Numbers last_tokens_;  ///< The last token of each of this rank's rows.
  Numbers table_;
  Numbers lengths_;
  std::map<std::pair<int, std::int64_t>, std::vector<SlotState>> slot_states_;
  HotStats counts_;
  int clock_ = 0;

  std::int64_t next_n_ = 1;
  Numbers seats_;
  Numbers batch_lengths_;
  std::vector<int> served_;
  Batch batch_;
  std::vector<Buffer> inputs_;
};

}  // namespace

DecodingCase random_decoding_case(std::uint64_t seed) {
  Random random(~seed);
  DecodingCase test_case{
      .seed = seed, .k = random.among({1, 5, 16, 33}), .next_n = random.between(1, 3)};
  test_case.slots = test_case.k * test_case.next_n + random.among({0, 0, 3, 40});
  test_case.seats = random.between(1, 4);
  return test_case;
}

std::string check_decoding(const DecodingCase& test_case, Device device,
                           std::optional<detail::sparse::Backend> backend) {
  DecodingOracle decoding(test_case, device, backend);
  for (int step = 0; step < test_case.steps; ++step) {
    try {
      decoding.step();
    } catch (const std::logic_error& error) {
      return detail::concat("seed ", test_case.seed, ", step ", step, ": ", error.what());
    }
  }
  return "";
}

}  // namespace kvferry::test
