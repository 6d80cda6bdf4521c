#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "copy/bounce_slots.hpp"
#include "copy/cpu/run_plan.hpp"
#include "copy/packing.hpp"
#include "copy/upload.hpp"
#include "kvferry/error.hpp"
#include "layout/plan.hpp"
#include "runtime/context_pool.hpp"
#include "runtime/os/doorbell.hpp"
#include "runtime/trace.hpp"

namespace kvferry::detail {

using PlanPtr = std::shared_ptr<const Plan>;

/// Runs chunks of plans in the background, on the CPU or a GPU. One thread starts jobs and polls
/// for their results. Once warm, the executor allocates nothing.
class Executor {
 public:
  /// What a job does. On a GPU, the kind also selects the stream.
  enum class JobKind : std::uint8_t {
    direct,    ///< From cache to cache, on a stream of its own.
    gather,    ///< From a cache into `linear`, in order with the GPU's other gathers.
    scatter,   ///< From `linear` into a cache, in order with the GPU's other scatters.
    checksum,  ///< Sums the cells of a whole gather or scatter plan, and copies nothing.
  };

  struct JobSpec {
    std::uint64_t tag = 0;  ///< Chosen by the caller, and returned in the result.
    JobKind kind = JobKind::direct;
    PlanPtr plan;
    Chunk chunk;
    Device device;
    std::byte* linear = nullptr;
    bool to_host = false;  ///< Copies a whole plan into pinned memory, on few SMs or by DMA.
    /// For a gather or a scatter: `linear` holds the chunk packed like this. A gather whose cells
    /// do not fit gathers them again, unpacked.
    std::optional<packing::Layout> packed{};
    std::optional<Memory::Kind> linear_memory{};  ///< Where `linear` lies, if that is known.
  };

  struct Result {
    std::uint64_t tag = 0;
    std::optional<Error> error;
    std::uint64_t checksum = 0;
    std::uint64_t packed_size = 0;  ///< What a gather has written, if it has packed its chunk.
  };

  /// `doorbell` rings when a CPU job ends. Resources for `depth` concurrent jobs are set up ahead.
  Executor(ContextPool& contexts, Doorbell& doorbell, std::size_t depth);
  /// Waits for all running jobs.
  ~Executor();
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;
  Executor(Executor&&) = delete;
  Executor& operator=(Executor&&) = delete;

  /// Does the set-up for a GPU that its first job would otherwise do, which takes milliseconds.
  void prepare(int gpu);

  /// Every call yields exactly one result, even if the job cannot start.
  void start(JobSpec spec);
  /// Appends the results of the jobs that have ended. Their writes are visible to all threads.
  void collect(std::vector<Result>& results);

  /// Whether a GPU job is running. GPU completion does not ring the doorbell, so the caller polls.
  [[nodiscard]] bool needs_polling() const;

 private:
  struct Job final : cpu::PlanBatch {
    void run(std::size_t task) noexcept override;
    void finished() noexcept override;

    Executor* executor = nullptr;
    JobSpec spec;
    Trace trace;
    ContextPool::PooledContext context;
    BounceSlots::Slot bounce_slot;
    std::optional<Error> error;
    std::atomic<bool> done{false};
    std::atomic<std::uint64_t> checksum{0};
    std::span<const std::uint64_t> partial_sums;  ///< The output of the GPU's checksum kernel.
    std::uint32_t spilled_on_cpu = 0;
    const std::uint32_t* spilled = nullptr;  ///< The count of spilled tiles, if the job packs.
  };

  struct CachedUpload {
    std::weak_ptr<const Plan> plan;
    Upload upload;
  };

  void launch(Job& job);
  void start_on_cpu(Job& job);
  void start_on_gpu(Job& job);
  void sum_on_gpu(Job& job);
  bool take_bounce_slot(Job& job);
  void scatter_through_slot(Job& job, Stream kernel_stream);
  void launch_kernel(Job& job, std::byte* linear, Stream stream);
  void pack_on_gpu(Job& job, std::byte* linear, Stream stream);
  bool retry_unpacked(Job& job);
  ExecutionContext& ordered_context(const JobSpec& spec);
  const std::byte* image_on_gpu(const JobSpec& spec, Stream stream);
  static bool has_ended(Job& job);

  ContextPool* contexts_;
  Doorbell* doorbell_;
  std::size_t depth_;
  std::set<int> prepared_gpus_;
  std::map<int, BounceSlots> bounce_slots_;  ///< By GPU, each made on its first use.
  std::vector<std::unique_ptr<Job>> running_;
  std::vector<std::unique_ptr<Job>> spare_;
  std::map<std::pair<int, JobKind>, ContextPool::PooledContext> ordered_streams_;
  std::vector<CachedUpload> uploads_;
  std::size_t gpu_packs_ = 0;
  std::atomic<int> jobs_on_pool_{0};  ///< Jobs whose pool thread may still touch this object.
};

}  // namespace kvferry::detail
