// A cache whose every byte a test can predict, on any device.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <vector>

#include "layout/span_data.hpp"
#include "runtime/buffer.hpp"
#include "runtime/gpu.hpp"
#include "support/random.hpp"

namespace kvferry::test {

constexpr int kLayers = 3;

template <typename T>
T& nth(std::vector<T>& items, std::int64_t index) {
  return items.at(static_cast<std::size_t>(index));
}

inline void randomize(std::span<std::byte> bytes, Random& random) {
  for (std::size_t at = 0; at < bytes.size(); at += 8) {
    const std::uint64_t bits = random.bits();
    std::memcpy(&bytes[at], &bits, std::min<std::size_t>(8, bytes.size() - at));
  }
}

struct RowShape {
  std::string name;
  std::int64_t item, heads, dim;

  [[nodiscard]] std::int64_t cell() const { return item * dim; }
  [[nodiscard]] DType dtype() const { return {.name = "void", .bytes = item}; }
};

/// A cache with random strides, and a host copy of what its memory should hold.
class MirroredCache {
 public:
  MirroredCache(const std::vector<RowShape>& shapes, std::int64_t rows, detail::Memory memory,
                Random& random)
      : shapes_(&shapes) {
    std::int64_t end = 0;
    for (const RowShape& shape : shapes) {
      Strides& layout = strides_.emplace_back();
      layout.rows = random.among({1, 2, 4});
      layout.blocks = (rows + layout.rows - 1) / layout.rows;
      const bool heads_outside = random.one_in(2);
      const std::int64_t inner = shape.dim + random.among({0, 0, 0, 1, 16});
      layout.row = heads_outside ? inner : inner * shape.heads;
      layout.head = heads_outside ? inner * layout.rows : inner;
      layout.block = inner * shape.heads * layout.rows;
      layout.layer_bytes = layout.block * layout.blocks * shape.item;
      layout.start = (end + 15) / 16 * 16 + random.among({0, 0, 16, 1}) * shape.item;
      end = layout.start + kLayers * layout.layer_bytes;
    }
    expected_.resize(static_cast<std::size_t>(end));
    randomize(expected_, random);
    memory_ = detail::Buffer(memory, expected_.size());
    device_ = memory.kind == detail::Memory::Kind::device ? Device::gpu() : Device::cpu();
    upload();
  }

  /// `like` supplies the fields that all planes share.
  [[nodiscard]] detail::CachePtr describe(const Plane& like, TokenShard shard) const {
    std::vector<Plane> planes;
    for (const RowShape& shape : *shapes_) {
      const Strides& layout = strides_[planes.size()];
      Plane& plane = planes.emplace_back(like);
      plane.name = shape.name;
      for (int layer = 0; layer < kLayers; ++layer) {
        plane.layers[layer] = {.data = memory_.data() + layout.start + layer * layout.layer_bytes,
                               .dtype = shape.dtype(),
                               .shape = {layout.blocks, layout.rows, shape.heads, shape.dim},
                               .strides = {layout.block, layout.row, layout.head, 1},
                               .device = device_};
      }
    }
    return detail::Access::data(Cache(planes, {.model = "", .token_shard = shard}));
  }

  std::span<std::byte> cell(std::size_t plane, int layer, std::int64_t row, std::int64_t head) {
    const Strides& layout = strides_[plane];
    const RowShape& shape = (*shapes_)[plane];
    const std::int64_t items =
        row / layout.rows * layout.block + row % layout.rows * layout.row + head * layout.head;
    return {&nth(expected_, layout.start + layer * layout.layer_bytes + items * shape.item),
            static_cast<std::size_t>(shape.cell())};
  }

  void upload() {
    detail::copy_and_wait(memory_.data(), expected_.data(), expected_.size(), device_);
  }

  [[nodiscard]] bool as_expected() const {
    std::vector<std::byte> actual(expected_.size());
    detail::copy_and_wait(actual.data(), memory_.data(), actual.size(), device_);
    return std::memcmp(actual.data(), expected_.data(), actual.size()) == 0;
  }

 private:
  struct Strides {
    std::int64_t blocks, rows, block, row, head, start, layer_bytes;
  };

  const std::vector<RowShape>* shapes_;
  std::vector<Strides> strides_;
  std::vector<std::byte> expected_;
  detail::Buffer memory_;
  Device device_;
};

}  // namespace kvferry::test
