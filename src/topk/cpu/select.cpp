#include "topk/cpu/select.hpp"

#include <algorithm>
#include <atomic>
#include <bit>
#include <new>
#include <span>
#include <vector>

#include "runtime/cpu/thread_pool.hpp"
#include "runtime/require.hpp"
#include "topk/sample.hpp"

namespace kvferry::detail::topk {
namespace {

constexpr std::uint32_t kFilterScores = 4096;
constexpr std::uint32_t kMaxCandidateKeys = 4 * kMaxTopk;
constexpr std::size_t kScratchEntries = kMaxCandidateKeys + kFilterScores + InnerLoops::kSlack;
// A row's sample takes one score in this many, or one in up to twice as many.
constexpr std::uint32_t kSampleSpacing = 32;
constexpr std::uint32_t kMinSampleBits = 8;
// Fewer scores than this are processed sooner than another thread wakes up.
constexpr std::uint64_t kTaskScores = 1U << 17U;

/// Selects rows one at a time, by guess, verify and refine. Each thread needs its own selector.
class RowSelector {
 public:
  RowSelector(const Problem& problem, InnerLoops loops) : problem_(&problem), loops_(loops) {}

  void select(std::uint32_t row_index) {
    const std::uint32_t k = problem_->k;
    const RowExtent extent = problem_->extent(row_index);
    std::int32_t* out = problem_->out + row_index * problem_->out_stride;
    if (extent.count <= k) {
      for (std::uint32_t i = 0; i < k; ++i)
        out[i] = i < extent.count ? problem_->result(row_index, i) : -1;
      return;
    }
    const HostRow row{.data = static_cast<const std::byte*>(problem_->scores) +
                              extent.offset * bytes_of(problem_->type),
                      .type = problem_->type};
    verify(row, extent.count, guess(row, extent.count));
    if (count_ < k) verify(row, extent.count, 0);
    refine();
    std::copy_n(indices_.begin(), k, out);
    if (!problem_->maps_indices) return;
    for (std::uint32_t i = 0; i < k; ++i) out[i] = problem_->result(row_index, indices_[i]);
  }

 private:
  /// Estimates from a sample a key that somewhat more than k scores reach. Returns 0 to keep all.
  std::uint32_t guess(HostRow row, std::uint32_t count) {
    const std::uint32_t size = std::min(std::bit_floor(count / kSampleSpacing), kMaxCandidateKeys);
    if (size < 1U << kMinSampleBits) return 0;
    const float share = static_cast<float>(size) / static_cast<float>(count);
    const auto rank =
        static_cast<std::uint32_t>(safe_rank(static_cast<float>(problem_->k) * share));
    if (rank >= size) return 0;
    // Read four adjacent scores at each position, because each position costs a cache miss.
    const auto bits = static_cast<std::uint32_t>(std::countr_zero(size / 4));
    for (std::uint32_t i = 0; i < size / 4; ++i) {
      indices_[i] = 4 * sample_position(i, bits, count / 4, 0);
      __builtin_prefetch(row.data + indices_[i] * bytes_of(row.type));
    }
    for (std::uint32_t i = 0; i < size; ++i) keys_[i] = row.key(indices_[i / 4] + i % 4);
    return cut_at(size, rank);
  }

  /// Collects the scores whose keys reach `min_key`; keeps at least k if there are that many. Once
  /// there are k candidates, later ties with `min_key` cannot win and are skipped. When the buffer
  /// fills up, `refine` shrinks it and raises `min_key`.
  void verify(HostRow row, std::uint32_t count, std::uint32_t min_key) {
    const std::uint32_t k = problem_->k;
    count_ = 0;
    for (std::uint32_t start = 0; start < count; start += kFilterScores) {
      if (count_ > kMaxCandidateKeys) min_key = refine();
      count_ += loops_.filter(row, start, std::min(count, start + kFilterScores),
                              min_key + (count_ >= k ? 1 : 0), candidates() + count_);
    }
  }

  /// Keeps exactly the k best candidates, in index order. Returns a key that all of them reach.
  std::uint32_t refine() {
    const std::uint32_t min_key = cut_at(count_, problem_->k);
    count_ = loops_.keep(candidates(), count_, min_key);
    // Any surplus candidates tie with `min_key`. Drop the ties with the highest indices.
    std::uint32_t first = count_;
    for (std::uint32_t surplus = count_ - problem_->k; surplus > 0;) {
      if (keys_[--first] == min_key) --surplus;
    }
    count_ = first + loops_.keep(candidates() + first, count_ - first, min_key + 1);
    return min_key;
  }

  /// A key that exactly `rank` of the first `count` keys reach or, if ties prevent that, the key at
  /// that rank. The search goes bit by bit: counting needs no stores, so it beats a histogram.
  [[nodiscard]] std::uint32_t cut_at(std::uint32_t count, std::uint32_t rank) const {
    std::uint32_t cut = 0;
    for (std::uint32_t bit = kSignBit; bit != 0; bit /= 2) {
      const std::uint32_t passing = loops_.count_at_least(keys_.first(count), cut | bit);
      if (passing >= rank) cut |= bit;
      if (passing == rank) break;
    }
    return cut;
  }

  [[nodiscard]] KeyedIndices candidates() {
    return {.keys = keys_.data(), .indices = indices_.data()};
  }

  /// The buffer is kept for the thread's lifetime: allocating it takes as long as selecting a row.
  static std::span<std::uint32_t> scratch() {
    thread_local std::vector<std::uint32_t> memory(2 * kScratchEntries);
    return memory;
  }

  const Problem* problem_;
  InnerLoops loops_;
  std::span<std::uint32_t> keys_ = scratch().first(kScratchEntries);
  std::span<std::uint32_t> indices_ = scratch().last(kScratchEntries);
  std::uint32_t count_ = 0;  ///< The number of candidates.
};

/// Each task takes the next few rows until none is left, which evens out ragged lengths.
class RowBatch final : public ThreadPool::Batch {
 public:
  RowBatch(const Problem& problem, InnerLoops loops) : problem_(&problem), loops_(loops) {}

  void run(std::size_t /*task*/) noexcept override {
    constexpr std::uint32_t kMinScores = 16384;
    const std::uint32_t step = 1 + kMinScores / (problem_->width + problem_->k);
    try {
      RowSelector selector(*problem_, loops_);
      for (std::uint32_t row = 0; (row = next_.fetch_add(step)) < problem_->rows;) {
        for (const std::uint32_t stop = std::min(problem_->rows, row + step); row < stop; ++row) {
          selector.select(row);
        }
      }
    } catch (const std::exception&) {
      failed_ = true;
    }
  }

  [[nodiscard]] bool failed() const { return failed_; }

 private:
  const Problem* problem_;
  InnerLoops loops_;
  std::atomic<std::uint32_t> next_ = 0;
  std::atomic<bool> failed_ = false;
};

}  // namespace

void select_on_cpu(const Problem& problem, InnerLoops loops) {
  RowBatch batch(problem, loops);
  const std::uint64_t scores = std::uint64_t{problem.rows} * problem.width;
  const std::uint64_t tasks = std::min<std::uint64_t>(problem.rows, scores / kTaskScores);
  if (tasks <= 1) {
    batch.run(0);  // Small calls never start the pool.
  } else {
    ThreadPool& pool = ThreadPool::shared();
    pool.run(batch, std::min<std::uint64_t>(tasks, pool.size()));
  }
  if (batch.failed()) fail(ErrorCode::system, "top-k could not allocate its working memory");
}

}  // namespace kvferry::detail::topk
