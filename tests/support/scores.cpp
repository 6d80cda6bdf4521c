#include "support/scores.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <numbers>
#include <numeric>

#include "runtime/require.hpp"
#include "topk/sample.hpp"

namespace kvferry::test {
namespace {

using detail::concat;
using detail::copy_and_wait;
using Index = std::int64_t;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr std::int32_t kPoison = -77;

float uniform(Random& random) { return static_cast<float>(random.bits() >> 40U) * 0x1p-24F; }

float normal(Random& random) {
  const float radius = std::sqrt(-2 * std::log(1 - uniform(random)));
  return radius * std::cos(2 * std::numbers::pi_v<float> * uniform(random));
}

float as_float(Index value) { return static_cast<float>(value); }

/// Rounds toward zero.
std::uint16_t to_half(float value) {
  const std::uint32_t sign = std::signbit(value) ? 0x8000 : 0;
  const float size = std::abs(value);
  std::uint32_t bits = std::isnan(value) ? 0x7E00 : 0x7C00;
  if (size < 0x1p-14F) {
    bits = static_cast<std::uint32_t>(size * 0x1p24F);
  } else if (size < 0x1p16F) {
    bits = (std::bit_cast<std::uint32_t>(size) >> 13U) - (112U << 10U);
  }
  return static_cast<std::uint16_t>(sign | bits);
}

/// Stores `score` as `type`, and returns the value after rounding.
double store(float score, ScoreType type, std::byte* at) {
  if (type == ScoreType::float32) {
    std::memcpy(at, &score, sizeof score);
    return score;
  }
  const auto top = static_cast<std::uint16_t>(std::bit_cast<std::uint32_t>(score) >> 16U);
  const std::uint16_t bits = type == ScoreType::float16 ? to_half(score) : top;
  std::memcpy(at, &bits, sizeof bits);
  return type == ScoreType::float16 ? from_half(bits)
                                    : std::bit_cast<float>(std::uint32_t{top} << 16U);
}

bool better(double a, double b) { return std::isnan(b) ? !std::isnan(a) : a > b; }

}  // namespace

// NOLINTBEGIN(modernize-use-designated-initializers,readability-function-cognitive-complexity)
const std::vector<Pattern>& patterns() {
  static const std::vector<Pattern> all = {
      {"normal", [](Index, Index, Random& r) { return normal(r); }},
      {"uniform", [](Index, Index, Random& r) { return uniform(r); }},
      {"narrow", [](Index, Index, Random& r) { return 1 + 0.245F * uniform(r); }},
      {"narrower", [](Index, Index, Random& r) { return 1 + 0.001F * uniform(r); }},
      {"huge", [](Index, Index, Random& r) { return normal(r) * 1e6F; }},
      {"tiny", [](Index, Index, Random& r) { return normal(r) * 1e-10F; }},
      {"denormal", [](Index, Index, Random& r) { return normal(r) * 1e-40F; }},
      {"ascending", [](Index i, Index, Random&) { return as_float(i); }},
      {"descending", [](Index i, Index, Random&) { return as_float(-i); }},
      {"period 4", [](Index i, Index, Random&) { return as_float(i % 4); }},
      {"period 1024", [](Index i, Index, Random&) { return as_float(i % 1024); }},
      {"equal", [](Index, Index, Random&) { return -3.5F; }},
      {"both zeros", [](Index, Index, Random& r) { return r.one_in(2) ? 0.0F : -0.0F; }},
      {"mostly zeros",
       [](Index i, Index, Random& r) { return i % 83 == 0 && i < 8300 ? 1 + uniform(r) : 0; }},
      {"late zeros", [](Index i, Index n, Random& r) { return i < n / 2 ? -1 - uniform(r) : 0; }},
      {"one infinity",
       [](Index i, Index n, Random& r) { return i == n / 3 ? kInfinity : normal(r); }},
      {"infinities", [](Index, Index, Random& r) { return r.one_in(30) ? kInfinity : -kInfinity; }},
      {"masked", [](Index, Index, Random& r) { return r.one_in(2) ? -3e38F : normal(r); }},
      {"mostly NaN",
       [](Index, Index n, Random& r) {
         if (r.between(0, n) > 200) return r.one_in(2) ? kNan : -kNan;
         return r.one_in(4) ? -kInfinity : normal(r);
       }},
      {"any bits",
       [](Index, Index, Random& r) {
         return std::bit_cast<float>(static_cast<std::uint32_t>(r.bits()));
       }},
      {"few levels", [](Index, Index, Random& r) { return std::round(4 * normal(r)); }},
      {"indexer",
       [](Index i, Index n, Random& r) {
         const float recent = 6 * std::exp(as_float(i - n) / 300);
         return -2.5F + 1.6F * normal(r) - std::log(1 - uniform(r)) + recent + (i < 4 ? 15.0F : 0);
       }},
  };
  return all;
}
// NOLINTEND(modernize-use-designated-initializers,readability-function-cognitive-complexity)

double from_half(std::uint16_t bits) {
  const int exponent = bits >> 10U & 31;
  const int fraction = bits & 1023;
  double size = std::ldexp(exponent == 0 ? 2 * fraction : 1024 + fraction, exponent - 25);
  if (exponent == 31) size = fraction == 0 ? kInfinity : kNan;
  return bits >= 0x8000 ? -size : size;
}

TopkCase misleading_case(float bias) {
  constexpr std::uint32_t kWidth = 1U << 19U;
  std::vector<bool> sampled(kWidth);
  for (std::uint32_t bits = 9; bits <= 12; ++bits) {
    for (std::uint32_t i = 0; i < 4U << bits; ++i) {
      const std::ptrdiff_t quad = detail::topk::sample_position(i / 4, bits, kWidth / 4, i % 4);
      std::fill_n(sampled.begin() + 4 * quad, 4, true);
    }
  }
  const auto score = [sampled, bias](Index i, Index, Random& random) {
    return uniform(random) + (sampled[static_cast<std::size_t>(i)] ? bias : 0);
  };
  return {.scores = {.name = "misleading", .score = score}, .width = kWidth, .k = 4096};
}

const Pattern& pattern(const std::string& name) {
  const auto found = std::ranges::find(patterns(), name, &Pattern::name);
  return patterns().at(static_cast<std::size_t>(found - patterns().begin()));
}

TopkCase random_topk_case(std::uint64_t seed, std::int64_t widest) {
  Random random(seed);
  TopkCase test_case{.scores = patterns()[random.below(patterns().size())], .seed = seed};
  test_case.k =
      random.one_in(2) ? random.among({1, 512, 1024, 2048, 4096}) : random.between(1, 4096);
  test_case.width = random.one_in(3)
                        ? random.among({test_case.k, 4096, 8192, 16384}) + random.between(-1, 4)
                        : random.between(1, widest);
  test_case.type = static_cast<ScoreType>(random.below(3));
  test_case.skew = random.one_in(2) ? 0 : random.between(1, 7);
  test_case.padding = random.one_in(2) ? 0 : random.between(1, 9);
  test_case.block_tokens = random.one_in(4) ? random.among({1, 64, 100}) : 0;
  const std::int64_t requests = random.between(1, 3);
  const std::size_t mode = random.below(3);
  if (mode == 1) {
    test_case.next_n = random.between(1, 3);
    test_case.compress_ratio = random.among({1, 1, 4, 7});
  }
  test_case.rows = requests * test_case.next_n;
  for (std::int64_t i = 0; i < requests; ++i) {
    if (mode == 1) {
      test_case.lengths.push_back(
          random.between(-2, test_case.width * test_case.compress_ratio * 9 / 8));
    } else if (mode == 2) {
      test_case.starts.push_back(random.between(-2, test_case.width / 2));
      test_case.ends.push_back(random.between(test_case.width / 3, test_case.width * 9 / 8));
    }
  }
  return test_case;
}

TopkTrial::TopkTrial(TopkCase test_case, Device device)
    : case_(std::move(test_case)), device_(device) {
  make_rows();
  make_options();
  out_.resize(static_cast<std::size_t>(case_.rows * options_.out_stride));
  place(out_);
}

template <typename T>
T* TopkTrial::place(const std::vector<T>& values) {
  const std::size_t bytes = values.size() * sizeof(T);
  std::byte* data = buffers_.emplace_back(detail::Memory::of(device_), std::max(bytes, 1UL)).data();
  if (bytes > 0) copy_and_wait(data, values.data(), bytes, device_);
  return reinterpret_cast<T*>(data);
}

void TopkTrial::make_rows() {
  const TopkCase& c = case_;
  const Index item = c.type == ScoreType::float32 ? 4 : 2;
  const Index stride = c.width + c.padding;
  std::vector<std::byte> bytes(
      static_cast<std::size_t>((c.skew + c.rows * stride - c.padding) * item));
  for (Index at = 0; at < std::ssize(bytes); at += item)
    store(kInfinity, c.type, bytes.data() + at);
  Random random(c.seed);
  for (Index r = 0; r < c.rows; ++r) {
    Index start = 0;
    Index count = c.width;
    if (!c.lengths.empty()) {
      const Index length = c.lengths.at(static_cast<std::size_t>(r / c.next_n));
      count =
          std::min(count, std::max(0L, length - c.next_n + r % c.next_n + 1) / c.compress_ratio);
    } else if (!c.starts.empty()) {
      start = std::max(0L, c.starts.at(static_cast<std::size_t>(r)));
      count = std::min(c.width, c.ends.at(static_cast<std::size_t>(r))) - start;
    }
    Row& row = rows_.emplace_back();
    for (Index i = 0; i < count; ++i) {
      std::byte* at = bytes.data() + (c.skew + r * stride + start + i) * item;
      row.scores.push_back(store(c.scores.score(i, count, random), c.type, at));
    }
    row.winners.resize(row.scores.size());
    std::iota(row.winners.begin(), row.winners.end(), 0);
    std::ranges::sort(row.winners, [&](std::int32_t a, std::int32_t b) {
      const double first = row.scores[static_cast<std::size_t>(a)];
      const double second = row.scores[static_cast<std::size_t>(b)];
      return better(first, second) || (!better(second, first) && a < b);
    });
    row.winners.resize(std::min(row.winners.size(), static_cast<std::size_t>(c.k)));
    std::ranges::sort(row.winners);
  }
  scores_ = {.data = place(bytes) + c.skew * item,
             .type = c.type,
             .rows = c.rows,
             .width = c.width,
             .row_stride = stride,
             .device = device_};
}

void TopkTrial::make_options() {
  const TopkCase& c = case_;
  options_ = {.next_n = c.next_n,
              .compress_ratio = c.compress_ratio,
              .block_tokens = c.block_tokens,
              .out_stride = c.k + c.padding};
  const auto integers = [&](const std::vector<Index>& values) -> Integers {
    if (values.empty()) return {};
    if (c.seed % 2 == 0) return {place(values), std::ssize(values)};
    return {place(std::vector<std::int32_t>(values.begin(), values.end())), std::ssize(values)};
  };
  options_.lengths = integers(c.lengths);
  options_.starts = integers(c.starts);
  options_.ends = integers(c.ends);
  if (c.block_tokens == 0) return;
  const Index columns = c.width / c.block_tokens + 1;
  table_.resize(static_cast<std::size_t>(c.rows / c.next_n * columns));
  std::iota(table_.begin(), table_.end(), 0);
  Random(c.seed).shuffle(table_);
  options_.block_table = {place(table_), c.rows / c.next_n, columns};
}

std::string TopkTrial::run_and_check(bool deterministic, const Run& run) {
  auto* out = reinterpret_cast<std::int32_t*>(buffers_.back().data());
  const std::size_t bytes = out_.size() * sizeof *out;
  std::ranges::fill(out_, kPoison);
  copy_and_wait(out, out_.data(), bytes, device_);
  options_.deterministic = deterministic;
  run(scores_, case_.k, out, options_);
  copy_and_wait(out_.data(), out, bytes, device_);
  if (std::ranges::count(out_, kPoison) != case_.rows * case_.padding) {
    return "a slot was left unwritten, or the padding was written";
  }
  for (Index row = 0; row < case_.rows; ++row) {
    if (const std::string found = check_row(row, deterministic); !found.empty()) {
      return concat(case_.scores.name, ", k ", case_.k, ", row ", row, " of ",
                    rows_[static_cast<std::size_t>(row)].scores.size(), ": ", found);
    }
  }
  return "";
}

std::vector<std::int32_t> TopkTrial::result(std::int64_t row) const {
  const auto start = out_.begin() + row * options_.out_stride;
  return {start, start + case_.k};
}

std::string TopkTrial::check_row(std::int64_t number, bool deterministic) const {
  const Row& row = rows_[static_cast<std::size_t>(number)];
  std::vector<std::int32_t> got = result(number);
  while (got.size() > row.winners.size()) {
    if (got.back() != -1) return "it is not filled up with -1";
    got.pop_back();
  }
  if (case_.block_tokens != 0) {
    const Index columns = options_.block_table.columns;
    std::vector<Index> entry_of(table_.size());
    for (std::size_t i = 0; i < table_.size(); ++i) {
      entry_of[static_cast<std::size_t>(table_[i])] = static_cast<Index>(i);
    }
    for (std::int32_t& slot : got) {
      const Index entry = entry_of.at(static_cast<std::size_t>(slot / case_.block_tokens)) -
                          number / case_.next_n * columns;
      slot = static_cast<std::int32_t>(entry * case_.block_tokens + slot % case_.block_tokens);
    }
  }
  if (deterministic || got.size() == row.scores.size()) {
    return got == row.winners ? "" : "it is not the first winners in ascending order";
  }
  std::ranges::sort(got);
  if (got == row.winners) return "";
  if (got.front() < 0 || got.back() >= std::ssize(row.scores)) return "an index is out of range";
  if (std::ranges::adjacent_find(got) != got.end()) return "an index comes twice";
  const auto scores_of = [&](const std::vector<std::int32_t>& indices) {
    std::vector<double> scores;
    scores.reserve(indices.size());
    for (const std::int32_t i : indices) scores.push_back(row.scores[static_cast<std::size_t>(i)]);
    std::ranges::sort(scores, better);
    return scores;
  };
  const auto tie = [](double a, double b) { return !better(a, b) && !better(b, a); };
  return std::ranges::equal(scores_of(got), scores_of(row.winners), tie) ? ""
                                                                         : "they are not the best";
}

}  // namespace kvferry::test
