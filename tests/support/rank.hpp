// Caches with memory behind them, and the oracle that says what that memory should hold.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kvferry/cache.hpp"
#include "runtime/buffer.hpp"
#include "support/random.hpp"

namespace kvferry::test {

constexpr Range range(std::int64_t start, std::int64_t stop) {
  return {.start = start, .stop = stop};
}

constexpr Heads heads(std::int64_t start, std::int64_t stop, std::int64_t total) {
  return {.start = start, .stop = stop, .total = total};
}

/// Puts a plane's arrays at a chosen place in its rank's memory.
struct Placement {
  std::int64_t offset = 0;              ///< The first layer's offset, in bytes.
  std::int64_t layer_bytes = 0;         ///< From one layer to the next.
  std::vector<std::int64_t> strides{};  ///< In elements.
};

/// A Plane, with extents in place of arrays.
struct PlaneShape {
  std::string name = "k";
  std::vector<int> layers = {0, 1};
  std::string axes = "block token head dim";
  DType dtype{.name = "bfloat16", .bytes = 2};
  std::int64_t rows = 4;  ///< The extent of the token axis; 1 if there is none.
  std::vector<std::int64_t> dims = {16};
  Heads heads{.start = 0, .stop = 2, .total = 2};
  bool replicated = false;
  std::int64_t tokens_per_row = 1;
  std::optional<std::int64_t> window{};
  bool state = false;
  std::string group = "default";
  std::optional<std::int64_t> block_tokens{};
  std::optional<Placement> placement{};
  /// If not 0, the elements are bf16 with exponents in a narrow range, as in a real cache, except
  /// that one in this many has any bits. Otherwise all bits are random.
  std::uint64_t wild_one_in = 0;
};

struct RankShape {
  std::vector<PlaneShape> planes = {PlaneShape{}};
  std::int64_t tokens = 64;  ///< The longest request.
  std::int64_t slots = 1;    ///< How many requests fit at once, each in its own blocks.
  TokenShard token_shard{};
  bool irregular = false;  ///< Permuted, padded and negative strides, and odd addresses.
  std::uint64_t seed = 0;  ///< Determines the tables, strides and noise.
};

/// A rank with two heads in two layers and 2 KiB a token. Elements are large, so the oracle is
/// fast.
inline RankShape bulky(std::uint64_t seed, std::int64_t tokens = 64, std::int64_t slots = 1) {
  return {.planes = {{.dtype = {.name = "void256", .bytes = 256}, .dims = {2}}},
          .tokens = tokens,
          .slots = slots,
          .seed = seed};
}

struct Request {
  Range tokens{};
  std::uint64_t content = 1;  ///< Requests with the same content agree in every cell.
  std::int64_t slot = 0;
  SpanOptions options{};
};

/// One rank's cache, with shuffled block tables and noise in every byte that is not a cell.
///
/// Each element of the logical array has a value derived from its coordinates. The oracle places
/// those values one by one, using only the address formula, in a copy of the rank's memory.
class Rank {
 public:
  explicit Rank(RankShape shape, Device device = {});

  /// Writes the request's cells, for a source. Nothing may be using the rank's memory.
  Span hold(const Request& request);
  /// Records the request's cells as expected without writing them, for a destination.
  Span expect(const Request& request);
  /// Neither writes nor expects anything.
  [[nodiscard]] Span span(const Request& request) const;

  /// Compares all of the rank's memory with what was held and expected. Empty if they are equal.
  [[nodiscard]] std::string difference() const;
  /// All of the rank's memory, read after the default stream has finished.
  [[nodiscard]] std::vector<std::byte> read() const;
  /// The size of the cells that were last held or expected.
  [[nodiscard]] std::uint64_t cell_bytes() const { return cell_bytes_; }
  [[nodiscard]] std::span<std::byte> memory() const { return {memory_.data(), memory_.size()}; }
  [[nodiscard]] const Cache& cache() const { return *cache_; }

 private:
  struct Layer {
    std::int64_t offset = 0;
    std::vector<std::int64_t> strides;
  };

  struct Arrays {
    std::vector<std::string> axes;
    std::vector<std::int64_t> shape;
    std::map<int, Layer> layers;
  };

  struct Group {
    std::int64_t entries = 1;  ///< The number of table entries for each slot.
    std::vector<std::int64_t> blocks;
  };

  void make_groups(Random& random);
  Arrays lay_out(const PlaneShape& plane, Random& random, std::int64_t& end) const;
  [[nodiscard]] Plane describe(const PlaneShape& plane, const Arrays& arrays) const;
  [[nodiscard]] BlockTable table(const std::string& group, std::int64_t slot) const;
  void place_layer(std::size_t index, int layer, const Request& request);
  void upload();

  RankShape shape_;
  Device device_;
  std::map<std::string, Group> groups_;
  std::vector<Arrays> arrays_;
  std::vector<std::byte> expected_;
  detail::Buffer memory_;
  std::optional<Cache> cache_;
  std::uint64_t cell_bytes_ = 0;
};

}  // namespace kvferry::test
