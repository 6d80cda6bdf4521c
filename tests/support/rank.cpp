#include "support/rank.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <functional>
#include <iterator>
#include <numeric>
#include <sstream>
#include <utility>

namespace kvferry::test {
namespace {

constexpr std::int64_t kGuardBytes = 256;
constexpr std::int64_t kSpareBlocks = 2;

void fill(std::byte* bytes, std::int64_t count, std::uint64_t seed) {
  for (; count >= 8; bytes += 8, count -= 8) {
    const std::uint64_t word = mix(++seed);
    std::memcpy(bytes, &word, sizeof word);
  }
  for (; count > 0; --count) *bytes++ = static_cast<std::byte>(mix(++seed));
}

/// Gives a bf16 an exponent that is one lower with half the probability, as small values have.
void narrow_exponent(std::byte* bf16, std::uint64_t random) {
  std::uint16_t bits = 0;
  std::memcpy(&bits, bf16, sizeof bits);
  const int exponent = 130 - std::countl_zero(random) - (random % 512 == 1 ? 40 : 0);
  bits = static_cast<std::uint16_t>((bits & 0x807F) | exponent << 7);
  std::memcpy(bf16, &bits, sizeof bits);
}

std::uint64_t combine(std::uint64_t seed, std::int64_t coordinate) {
  return mix(seed * 31 + static_cast<std::uint64_t>(coordinate) + 1);
}

template <typename T>
bool selected(const std::optional<std::vector<T>>& choice, const T& item) {
  return !choice || std::ranges::count(*choice, item) > 0;
}

std::int64_t rows_per_entry(const PlaneShape& plane) {
  return plane.block_tokens && !plane.state ? *plane.block_tokens / plane.tokens_per_row
                                            : plane.rows;
}

std::int64_t entries_for(const PlaneShape& plane, std::int64_t tokens) {
  if (plane.state && !plane.block_tokens) return 1;
  const std::int64_t each = plane.block_tokens.value_or(plane.rows * plane.tokens_per_row);
  return (tokens + each - 1) / each;
}

Range moved_rows(const PlaneShape& plane, Range tokens) {
  if (plane.state) return range(0, 1);
  if (plane.window) tokens.start = std::max<std::int64_t>(0, tokens.stop - *plane.window);
  return range(tokens.start / plane.tokens_per_row, tokens.stop / plane.tokens_per_row);
}

/// The local number of `row` on this rank, or nothing if another rank holds the row.
std::optional<std::int64_t> local_row(const PlaneShape& plane, const TokenShard& shard,
                                      std::int64_t row, Range tokens) {
  if (plane.state) return plane.block_tokens ? (tokens.stop - 1) / *plane.block_tokens : 0;
  const std::int64_t token = row * plane.tokens_per_row;
  if (token / shard.run % shard.size != shard.rank) return std::nullopt;
  return (token / (shard.run * shard.size) * shard.run + token % shard.run) / plane.tokens_per_row;
}

std::vector<std::int64_t> make_strides(const std::vector<std::int64_t>& shape, bool irregular,
                                       Random& random) {
  std::vector<std::size_t> innermost_first(shape.size());
  std::iota(innermost_first.rbegin(), innermost_first.rend(), 0);
  if (irregular && random.one_in(3)) random.shuffle(innermost_first);
  std::vector<std::int64_t> strides(shape.size());
  std::int64_t stride = 1;
  for (const std::size_t axis : innermost_first) {
    if (irregular && random.one_in(5)) stride += random.among({1, 2, 3, 8, 16});
    strides[axis] = irregular && random.one_in(8) ? -stride : stride;
    stride *= shape[axis];
  }
  return strides;
}

}  // namespace

Rank::Rank(RankShape shape, Device device) : shape_(std::move(shape)), device_(device) {
  Random random(shape_.seed);
  make_groups(random);
  std::int64_t end = 0;
  for (const PlaneShape& plane : shape_.planes) arrays_.push_back(lay_out(plane, random, end));

  expected_.resize(static_cast<std::size_t>(end + kGuardBytes));
  fill(expected_.data(), std::ssize(expected_), random.bits());
  memory_ = detail::Buffer(detail::Memory::of(device), expected_.size());
  upload();

  std::vector<Plane> planes;
  planes.reserve(arrays_.size());
  for (std::size_t i = 0; i < arrays_.size(); ++i) {
    planes.push_back(describe(shape_.planes[i], arrays_[i]));
  }
  cache_.emplace(planes, CacheOptions{.model = "test", .token_shard = shape_.token_shard});
}

void Rank::make_groups(Random& random) {
  for (const PlaneShape& plane : shape_.planes) {
    Group& group = groups_[plane.group];
    group.entries = std::max(group.entries, entries_for(plane, shape_.tokens));
  }
  for (auto& [name, group] : groups_) {
    group.blocks.resize(static_cast<std::size_t>(group.entries * shape_.slots + kSpareBlocks));
    std::iota(group.blocks.begin(), group.blocks.end(), 0);
    random.shuffle(group.blocks);
  }
}

/// Places the plane's layers after `end`, and advances `end` past them.
Rank::Arrays Rank::lay_out(const PlaneShape& plane, Random& random, std::int64_t& end) const {
  const std::map<std::string, std::int64_t> extents = {
      {"block", std::ssize(groups_.at(plane.group).blocks) * rows_per_entry(plane) / plane.rows},
      {"token", plane.rows},
      {"head", plane.heads.stop - plane.heads.start}};
  Arrays arrays;
  std::istringstream words(plane.axes);
  auto dim = plane.dims.begin();
  for (std::string axis; words >> axis;) {
    arrays.shape.push_back(axis == "dim" ? *dim++ : extents.at(axis));
    arrays.axes.push_back(axis);
  }

  std::vector<std::int64_t> strides = plane.placement
                                          ? plane.placement->strides
                                          : make_strides(arrays.shape, shape_.irregular, random);
  for (const int id : plane.layers) {
    if (shape_.irregular && random.one_in(4)) strides = make_strides(arrays.shape, true, random);
    std::int64_t below = 0;
    std::int64_t above = plane.dtype.bytes;
    for (std::size_t axis = 0; axis < strides.size(); ++axis) {
      (strides[axis] < 0 ? below : above) +=
          (arrays.shape[axis] - 1) * std::abs(strides[axis]) * plane.dtype.bytes;
    }
    std::int64_t offset = ((end + below) / kGuardBytes + 2) * kGuardBytes;
    if (shape_.irregular && random.one_in(5)) offset += random.among({1, 2, 4, 8, 16});
    if (plane.placement) {
      offset = plane.placement->offset + std::ssize(arrays.layers) * plane.placement->layer_bytes;
    }
    arrays.layers[id] = {.offset = offset, .strides = strides};
    end = std::max(end, offset + above);
  }
  return arrays;
}

Plane Rank::describe(const PlaneShape& plane, const Arrays& arrays) const {
  Plane described{.name = plane.name,
                  .axes = plane.axes,
                  .replicated = plane.replicated,
                  .tokens_per_row = plane.tokens_per_row,
                  .window = plane.window,
                  .state = plane.state,
                  .group = plane.group,
                  .block_tokens = plane.block_tokens};
  if (!plane.replicated) described.heads = plane.heads;
  for (const auto& [id, layer] : arrays.layers) {
    described.layers[id] = {.data = memory_.data() + layer.offset,
                            .dtype = plane.dtype,
                            .shape = arrays.shape,
                            .strides = layer.strides,
                            .device = device_};
  }
  return described;
}

BlockTable Rank::table(const std::string& group, std::int64_t slot) const {
  const auto& [entries, blocks] = groups_.at(group);
  return BlockTable(blocks).subspan(static_cast<std::size_t>(slot * entries),
                                    static_cast<std::size_t>(entries));
}

Span Rank::span(const Request& request) const {
  std::map<std::string, BlockTable> tables;
  for (const auto& [name, group] : groups_) tables[name] = table(name, request.slot);
  return cache().span(tables, request.tokens, request.options);
}

Span Rank::expect(const Request& request) {
  cell_bytes_ = 0;
  for (std::size_t i = 0; i < shape_.planes.size(); ++i) {
    if (!selected(request.options.planes, shape_.planes[i].name)) continue;
    for (const int layer : shape_.planes[i].layers) {
      if (selected(request.options.layers, layer)) place_layer(i, layer, request);
    }
  }
  return span(request);
}

Span Rank::hold(const Request& request) {
  Span held = expect(request);
  upload();
  return held;
}

void Rank::place_layer(std::size_t index, int layer, const Request& request) {
  const PlaneShape& plane = shape_.planes[index];
  const Arrays& arrays = arrays_[index];
  const auto& [offset, strides] = arrays.layers.at(layer);

  std::map<std::string, std::int64_t> stride_of;
  // The offsets of one cell's elements, in row-major order.
  std::vector<std::int64_t> elements = {0};
  for (std::size_t axis = 0; axis < strides.size(); ++axis) {
    stride_of[arrays.axes[axis]] = strides[axis];
    if (arrays.axes[axis] != "dim") continue;
    for (const std::int64_t outer : std::exchange(elements, {})) {
      for (std::int64_t i = 0; i < arrays.shape[axis]; ++i) {
        elements.push_back(outer + i * strides[axis]);
      }
    }
  }

  const BlockTable blocks = table(plane.group, request.slot);
  const std::int64_t per_entry = rows_per_entry(plane);
  const std::uint64_t seed = combine(request.content + std::hash<std::string>{}(plane.name), layer);
  const Range rows = moved_rows(plane, request.tokens);
  for (std::int64_t row = rows.start; row < rows.stop; ++row) {
    const auto local = local_row(plane, shape_.token_shard, row, request.tokens);
    if (!local) continue;
    const std::int64_t entry = blocks[static_cast<std::size_t>(*local / per_entry)];
    const std::int64_t block = (entry * per_entry + *local % per_entry) / plane.rows;
    const std::int64_t start =
        block * stride_of["block"] + *local % plane.rows * stride_of["token"];
    for (std::int64_t head = plane.heads.start; head < plane.heads.stop; ++head) {
      const std::int64_t cell = start + (head - plane.heads.start) * stride_of["head"];
      std::uint64_t value = combine(combine(seed, row), head);
      for (const std::int64_t element : elements) {
        const std::int64_t address = offset + (cell + element) * plane.dtype.bytes;
        std::byte* bytes = &expected_.at(static_cast<std::size_t>(address));
        fill(bytes, plane.dtype.bytes, value = mix(value));
        if (plane.wild_one_in > 0 && value % plane.wild_one_in != 0) narrow_exponent(bytes, value);
        cell_bytes_ += static_cast<std::uint64_t>(plane.dtype.bytes);
      }
    }
  }
}

void Rank::upload() {
  detail::copy_and_wait(memory_.data(), expected_.data(), expected_.size(), device_);
}

std::vector<std::byte> Rank::read() const {
  std::vector<std::byte> bytes(expected_.size());
  detail::copy_and_wait(bytes.data(), memory_.data(), bytes.size(), device_);
  return bytes;
}

std::string Rank::difference() const {
  const std::vector<std::byte> actual = read();
  if (std::memcmp(actual.data(), expected_.data(), actual.size()) == 0) return {};
  const auto first = std::ranges::mismatch(actual, expected_).in1 - actual.begin();
  const auto count = std::transform_reduce(actual.begin(), actual.end(), expected_.begin(), 0L,
                                           std::plus{}, std::not_equal_to{});
  return std::to_string(count) + " of " + std::to_string(actual.size()) +
         " bytes differ, the first at " + std::to_string(first);
}

}  // namespace kvferry::test
