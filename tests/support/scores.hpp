// Inputs for top-k, and the oracle that sorts them.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "kvferry/topk.hpp"
#include "runtime/buffer.hpp"
#include "support/random.hpp"

namespace kvferry::test {

struct Pattern {
  std::string name;
  std::function<float(std::int64_t index, std::int64_t width, Random& random)> score;
};

/// Normal scores first, followed by distributions that are known to make a top-k wrong or slow.
const std::vector<Pattern>& patterns();
const Pattern& pattern(const std::string& name);

struct TopkCase {
  Pattern scores = patterns().front();
  std::int64_t rows = 1;
  std::int64_t width = 4096;
  std::int64_t k = 2048;
  ScoreType type = ScoreType::float32;
  std::int64_t skew = 0;     ///< Elements before the first row.
  std::int64_t padding = 0;  ///< Elements between rows, of the scores and of the result.
  std::vector<std::int64_t> lengths{};
  std::int64_t next_n = 1;
  std::int64_t compress_ratio = 1;
  std::vector<std::int64_t> starts{};
  std::vector<std::int64_t> ends{};
  std::int64_t block_tokens = 0;  ///< If not 0, each request gets a shuffled block table.
  std::uint64_t seed = 0;
};

TopkCase random_topk_case(std::uint64_t seed, std::int64_t widest);
/// A row in which every score that could be sampled is `bias` above the others.
TopkCase misleading_case(float bias);

double from_half(std::uint16_t bits);

/// A case's arrays in a device's memory. Scores outside a row's extent are +inf, so that reading
/// one gives a wrong result.
class TopkTrial {
 public:
  using Run = std::function<void(const Scores&, std::int64_t, std::int32_t*, const TopkOptions&)>;

  TopkTrial(TopkCase test_case, Device device);

  /// Runs the case into a poisoned output. Returns what is wrong with the output, or nothing.
  std::string run_and_check(bool deterministic, const Run& run = topk);
  /// One row of the last run's output, without the padding.
  [[nodiscard]] std::vector<std::int32_t> result(std::int64_t row) const;

 private:
  struct Row {
    std::vector<double> scores;
    std::vector<std::int32_t> winners;  ///< Ascending.
  };

  template <typename T>
  T* place(const std::vector<T>& values);
  void make_rows();
  void make_options();
  [[nodiscard]] std::string check_row(std::int64_t number, bool deterministic) const;

  TopkCase case_;
  Device device_;
  std::vector<Row> rows_;
  std::vector<std::int32_t> table_;
  std::vector<detail::Buffer> buffers_;
  Scores scores_;
  TopkOptions options_;
  std::vector<std::int32_t> out_;
};

}  // namespace kvferry::test
