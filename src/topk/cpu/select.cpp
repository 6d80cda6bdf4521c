#include "topk/cpu/select.hpp"

#include <algorithm>
#include <array>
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

constexpr std::uint32_t kDigitBits = 10;
constexpr std::uint32_t kStretch = 4096;
// A row's sample is one score in this many, or up to twice that.
constexpr std::uint32_t kSampleSpacing = 32;
constexpr std::uint32_t kLeastSampleBits = 8;
// Less than this is done sooner than another thread wakes.
constexpr std::uint64_t kTaskScores = 1U << 17U;

/// The key of a rank, and how many keys are larger.
struct Ranked {
  std::uint32_t key;
  std::uint32_t larger;
};

/// One thread's working memory, which it keeps from row to row.
class RowSelector {
 public:
  RowSelector(const Problem& problem, Filter filter) : problem_(&problem), filter_(filter) {}

  void select(std::uint32_t number) {
    const std::uint32_t k = problem_->k;
    const Extent extent = problem_->extent(number);
    std::int32_t* out = problem_->out + number * problem_->out_stride;
    if (extent.count <= k) {
      for (std::uint32_t i = 0; i < k; ++i)
        out[i] = i < extent.count ? problem_->result(number, i) : -1;
      return;
    }
    const HostRow row{.data = static_cast<const std::byte*>(problem_->scores) +
                              extent.offset * bytes_of(problem_->type),
                      .type = problem_->type};
    verify(row, extent.count, guess(row, extent.count));
    if (count_ < k) verify(row, extent.count, 0);
    refine();
    for (std::uint32_t i = 0; i < k; ++i) out[i] = problem_->result(number, indices_[i]);
  }

 private:
  std::uint32_t guess(HostRow row, std::uint32_t count) {
    const std::uint32_t size = std::bit_floor(count / kSampleSpacing);
    if (size < 1U << kLeastSampleBits) return 0;
    const float share = static_cast<float>(size) / static_cast<float>(count);
    const auto rank =
        static_cast<std::uint32_t>(safe_rank(static_cast<float>(problem_->k) * share));
    if (rank >= size) return 0;
    reserve(size);
    const auto bits = static_cast<std::uint32_t>(std::countr_zero(size));
    for (std::uint32_t i = 0; i < size; ++i) keys_[i] = row.key(sample_place(i, bits, count, 0));
    return rank_of(size, rank).key;
  }

  /// Keeps at least k candidates if that many reach `least`. Once it has k, a later score that only
  /// ties with `least` cannot win; and it raises `least` before they can fill much memory.
  void verify(HostRow row, std::uint32_t count, std::uint32_t least) {
    const std::uint32_t k = problem_->k;
    count_ = 0;
    for (std::uint32_t start = 0; start < count; start += kStretch) {
      if (count_ > 8 * kMaxTopk) least = refine();
      reserve(count_ + kStretch + kFilterSlack);
      count_ += filter_(row, start, std::min(count, start + kStretch),
                        least + (count_ >= k ? 1 : 0), &keys_[count_], &indices_[count_]);
    }
  }

  /// Keeps just the k best candidates, in order, and returns the key of the last of them.
  std::uint32_t refine() {
    const Ranked last = rank_of(count_, problem_->k);
    std::uint32_t ties = problem_->k - last.larger;
    std::uint32_t kept = 0;
    for (std::uint32_t i = 0; i < count_; ++i) {
      const std::uint32_t key = keys_[i];
      keys_[kept] = key;
      indices_[kept] = indices_[i];
      kept += key > last.key ? 1 : 0;
      if (key == last.key && ties > 0) [[unlikely]] {
        --ties;
        ++kept;
      }
    }
    count_ = kept;
    return last.key;
  }

  /// Radix selection among the first `count` keys. Each round spreads their range over the bins.
  Ranked rank_of(std::uint32_t count, std::uint32_t rank) {
    std::span<const std::uint32_t> keys = std::span(keys_).first(count);
    std::uint32_t larger = 0;
    while (true) {
      std::uint32_t least = ~0U;
      std::uint32_t most = 0;
      for (const std::uint32_t key : keys) {
        least = std::min(least, key);
        most = std::max(most, key);
      }
      if (least == most) return {.key = most, .larger = larger};
      const auto bits = static_cast<std::uint32_t>(std::bit_width(most - least));
      const std::uint32_t shift = std::max(bits, kDigitBits) - kDigitBits;
      std::array<std::uint32_t, 1U << kDigitBits> bins{};
      for (const std::uint32_t key : keys) ++bins[(most - key) >> shift];
      std::uint32_t bin = 0;
      while (larger + bins[bin] < rank) larger += bins[bin++];
      std::size_t kept = 0;
      for (const std::uint32_t key : keys) {
        rest_[kept] = key;
        kept += (most - key) >> shift == bin ? 1 : 0;
      }
      keys = std::span(rest_).first(kept);
    }
  }

  void reserve(std::size_t count) {
    if (keys_.size() >= count) return;
    for (auto* each : {&keys_, &indices_, &rest_}) each->resize(count + count / 2);
  }

  const Problem* problem_;
  Filter filter_;
  std::vector<std::uint32_t> keys_;
  std::vector<std::uint32_t> indices_;
  std::vector<std::uint32_t> rest_;
  std::uint32_t count_ = 0;  ///< Of the candidates.
};

/// Each task takes the next few rows until none is left, which evens out ragged lengths.
class RowBatch final : public ThreadPool::Batch {
 public:
  RowBatch(const Problem& problem, Filter filter) : problem_(&problem), filter_(filter) {}

  void run(std::size_t /*task*/) noexcept override {
    constexpr std::uint32_t kLeastScores = 16384;
    const std::uint32_t step = 1 + kLeastScores / (problem_->width + problem_->k);
    try {
      RowSelector selector(*problem_, filter_);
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
  Filter filter_;
  std::atomic<std::uint32_t> next_ = 0;
  std::atomic<bool> failed_ = false;
};

}  // namespace

void select_on_cpu(const Problem& problem, Filter filter) {
  RowBatch batch(problem, filter);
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
