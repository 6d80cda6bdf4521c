#include "copy/executor.hpp"

#include <algorithm>
#include <numeric>
#include <thread>
#include <utility>

#include "copy/cpu/run_packed.hpp"
#include "copy/cpu/strided.hpp"
#include "copy/cpu/sum_cells.hpp"
#include "copy/host_plan.hpp"
#include "copy/launch.hpp"
#include "runtime/require.hpp"

namespace kvferry::detail {
namespace {

const char* trace_name(Executor::JobKind kind) {
  switch (kind) {
    case Executor::JobKind::direct:
      return "direct";
    case Executor::JobKind::gather:
      return "gather";
    case Executor::JobKind::scatter:
      return "scatter";
    case Executor::JobKind::checksum:
      return "checksum";
  }
  return "";
}

std::uint64_t linear_bytes_of(const Executor::JobSpec& spec) {
  return spec.packed ? spec.packed->bytes() : spec.chunk.size();
}

/// A small job is cut into one task for each thread that is likely to be awake.
std::uint64_t task_bytes_for(std::uint64_t job_bytes) {
  constexpr std::uint64_t kMinTaskBytes = 64U << 10U;
  constexpr std::uint64_t kAlignment = packing::kTileBytes;
  if (polling_threads() == 0) return kTaskBytes;
  const std::uint64_t step = kAlignment * polling_threads();
  return std::clamp((job_bytes + step - 1) / step * kAlignment, kMinTaskBytes, kTaskBytes);
}

}  // namespace

Executor::Executor(ContextPool& contexts, Doorbell& doorbell, std::size_t depth)
    : contexts_(&contexts), doorbell_(&doorbell), depth_(depth) {
  running_.reserve(depth);
  for (std::size_t i = 0; i < depth; ++i) spare_.push_back(std::make_unique<Job>());
}

Executor::~Executor() {
  for (const auto& job : running_) {
    while (!has_ended(*job)) std::this_thread::yield();
  }
  while (jobs_on_pool_.load() > 0) std::this_thread::yield();
}

void Executor::Job::run(std::size_t task) noexcept {
  if (spec.kind == JobKind::checksum) {
    checksum += cpu::sum_cells(*spec.plan, chunk_of(task));
  } else if (spec.packed) {
    const cpu::PackedChunk packed{
        .chunk = spec.chunk, .buffer = spec.linear, .layout = *spec.packed};
    if (spec.kind == JobKind::gather) {
      cpu::pack_chunk(*spec.plan, packed, chunk_of(task), spilled_on_cpu);
    } else {
      cpu::unpack_chunk(*spec.plan, packed, chunk_of(task));
    }
    cpu::publish_stores();
  } else {
    PlanBatch::run(task);
  }
}

void Executor::Job::finished() noexcept {
  Executor& owner = *executor;
  done.store(true);
  owner.doorbell_->ring();
  --owner.jobs_on_pool_;
}

void Executor::prepare(int gpu) {
  if (prepared_gpus_.contains(gpu)) return;
  const gpu::DeviceScope scope(gpu);
  gpu::properties(gpu);
  gpu::load_plan_kernels();
  gpu::load_packing_kernels(gpu);
  contexts_->reserve(gpu, depth_);
  prepared_gpus_.insert(gpu);
}

void Executor::start(JobSpec spec) {
  if (spare_.empty()) spare_.push_back(std::make_unique<Job>());
  Job& job = *running_.emplace_back(std::move(spare_.back()));
  spare_.pop_back();
  job.executor = this;
  job.trace = Trace(trace_name(spec.kind));
  job.spec = std::move(spec);
  launch(job);
}

void Executor::launch(Job& job) {
  job.done.store(false);
  job.spilled_on_cpu = 0;
  job.spilled = job.spec.packed && job.spec.kind == JobKind::gather ? &job.spilled_on_cpu : nullptr;
  job.checksum.store(0);
  try {
    if (job.spec.device.is_gpu()) {
      start_on_gpu(job);
    } else {
      start_on_cpu(job);
    }
  } catch (const std::exception&) {
    job.error = current_error();
    job.done.store(true);
  }
}

void Executor::start_on_cpu(Job& job) {
  const JobSpec& spec = job.spec;
  const std::size_t tasks =
      job.prepare(*spec.plan, spec.chunk, spec.linear, task_bytes_for(spec.chunk.size()));
  // Handing a single task to the pool takes longer than running it here.
  if (tasks <= 1) {
    job.run(0);
    job.done.store(true);
    return;
  }
  ThreadPool& pool = ThreadPool::shared();
  ++jobs_on_pool_;
  pool.submit(job, tasks);
}

void Executor::start_on_gpu(Job& job) {
  const JobSpec& spec = job.spec;
  const int device = spec.device.index;
  const gpu::DeviceScope scope(device);
  prepare(device);
  if (spec.kind == JobKind::checksum) {
    sum_on_gpu(job);
    return;
  }
  job.context = contexts_->acquire(device);
  const Stream stream =
      spec.kind == JobKind::direct ? job.context->stream() : ordered_context(spec).stream();
  if (spec.to_host) {
    Stats unused;
    try {
      enqueue_host_plan(
          *spec.plan,
          {.gpu = device, .direction = CopyDirection::to_host, .stream = stream, .policy = {}}, {},
          unused);
    } catch (const std::exception&) {
      job.error = current_error();  // The job ends only after the work already enqueued has ended.
    }
  } else if (take_bounce_slot(job)) {
    scatter_through_slot(job, stream);
  } else {
    launch_kernel(job, spec.linear, stream);
  }
  gpu::record(job.context->event(), stream);
}

bool Executor::take_bounce_slot(Job& job) {
  const JobSpec& spec = job.spec;
  const bool reads_pinned =
      spec.kind == JobKind::scatter && spec.linear_memory == Memory::Kind::pinned;
  if (!reads_pinned || !BounceSlots::suit(linear_bytes_of(spec))) return false;
  auto& slots = bounce_slots_.try_emplace(spec.device.index, Memory::of(spec.device)).first->second;
  job.bounce_slot = slots.take();
  return job.bounce_slot != nullptr;
}

// The DMA runs on the job's own stream, so that it need not wait for other chunks' kernels.
void Executor::scatter_through_slot(Job& job, Stream kernel_stream) {
  const JobSpec& spec = job.spec;
  const Stream dma_stream = job.context->stream();
  const gpu::Event event = job.context->event();
  std::byte* slot = job.bounce_slot.get();
  try {
    gpu::copy_async(slot, spec.linear, linear_bytes_of(spec), dma_stream);
    gpu::record(event, dma_stream);
    gpu::wait(kernel_stream, event);
    launch_kernel(job, slot, kernel_stream);
  } catch (const std::exception&) {
    // The job ends now, and another may take its slot.
    gpu::synchronize(kernel_stream);
    gpu::synchronize(dma_stream);
    throw;
  }
}

void Executor::launch_kernel(Job& job, std::byte* linear, Stream stream) {
  const JobSpec& spec = job.spec;
  if (spec.packed) {
    pack_on_gpu(job, linear, stream);
  } else {
    gpu::launch_plan(*spec.plan, spec.chunk, linear, image_on_gpu(spec, stream), spec.device.index,
                     stream);
  }
}

// Gathers run in order, so they share one counter on the GPU. Each has its own copy on the host.
void Executor::pack_on_gpu(Job& job, std::byte* linear, Stream stream) {
  constexpr std::size_t kHostCounters = 1024;  // Far more than the jobs that run at once.
  const JobSpec& spec = job.spec;
  const int device = spec.device.index;
  PlanView view = spec.plan->view();
  view.image = image_on_gpu(spec, stream);
  // Few SMs are enough to fill the bus.
  const bool crosses_bus = !job.bounce_slot && spec.linear_memory != Memory::Kind::device;
  const auto sms =
      static_cast<unsigned>(crosses_bus ? CopyPolicy{}.max_sms : gpu::properties(device).sm_count);
  const packing::TileRef first{.buffer = linear, .layout = *spec.packed};
  if (spec.kind == JobKind::scatter) {
    gpu::launch_packed_chunk(view, spec.chunk, packing::Direction::unpack, first, nullptr, sms,
                             device, stream);
    return;
  }
  ExecutionContext& context = ordered_context(spec);
  auto* on_gpu = reinterpret_cast<std::uint32_t*>(context.scratch(sizeof(std::uint32_t)));
  auto* on_host = reinterpret_cast<std::uint32_t*>(context.pinned(kHostCounters * sizeof *on_gpu)) +
                  gpu_packs_++ % kHostCounters;
  *on_host = 0;
  gpu::copy_async(on_gpu, on_host, sizeof *on_gpu, stream);
  gpu::launch_packed_chunk(view, spec.chunk, packing::Direction::pack, first, on_gpu, sms, device,
                           stream);
  gpu::copy_async(on_host, on_gpu, sizeof *on_gpu, stream);
  job.spilled = on_host;
}

/// For a job that has ended. Returns false unless it was a gather that overflowed its spill slots.
bool Executor::retry_unpacked(Job& job) {
  if (job.error || job.spilled == nullptr || *job.spilled <= job.spec.packed->spill_slots)
    return false;
  job.spec.packed.reset();
  job.context.reset();
  launch(job);
  return true;
}

// The pinned buffer holds the partial sums, followed by the plan's image for upload.
void Executor::sum_on_gpu(Job& job) {
  constexpr std::size_t kPartialSumsBytes = gpu::kMaxPartialSums * sizeof(std::uint64_t);
  const std::span<const std::byte> image = job.spec.plan->image();
  const std::size_t bytes = kPartialSumsBytes + image.size();
  job.context = contexts_->acquire(job.spec.device.index, bytes);
  const Stream stream = job.context->stream();
  std::byte* pinned = job.context->pinned(bytes);
  std::byte* uploaded = job.context->scratch(bytes);
  std::ranges::copy(image, pinned + kPartialSumsBytes);
  gpu::copy_async(uploaded, pinned + kPartialSumsBytes, image.size(), stream);
  auto* partial_sums = reinterpret_cast<std::uint64_t*>(pinned);
  job.partial_sums = {partial_sums,
                      gpu::launch_sum(*job.spec.plan, uploaded, partial_sums, stream)};
  gpu::record(job.context->event(), stream);
}

// All gathers on a GPU share one stream, and all scatters another, so that their chunks end one by
// one. Concurrent chunks would all end late, and the next stage of the pipeline could not start.
ExecutionContext& Executor::ordered_context(const JobSpec& spec) {
  ContextPool::PooledContext& context = ordered_streams_[{spec.device.index, spec.kind}];
  if (!context) context = contexts_->acquire(spec.device.index);
  return *context;
}

// A plan is uploaded once for all its chunks, if it is large or they are packed.
const std::byte* Executor::image_on_gpu(const JobSpec& spec, Stream stream) {
  if (!spec.packed && !gpu::needs_upload(*spec.plan)) return nullptr;
  for (const CachedUpload& cached : uploads_) {
    if (cached.plan.lock() != spec.plan) continue;
    cached.upload.enqueue_wait(stream);
    return cached.upload.image();
  }
  uploads_.push_back({.plan = spec.plan,
                      .upload = Upload(spec.plan->image(), *contexts_, spec.device.index, stream)});
  return uploads_.back().upload.image();
}

bool Executor::has_ended(Job& job) {
  if (job.done.load()) return true;
  try {
    return job.context && gpu::reached(job.context->event());
  } catch (const Error& error) {
    job.error = error;
    return true;
  }
}

void Executor::collect(std::vector<Result>& results) {
  for (auto& job : running_) {
    if (!has_ended(*job) || (retry_unpacked(*job) && !has_ended(*job))) continue;
    const bool packed = job->spilled != nullptr && !job->error;
    const auto partial_sums = std::exchange(job->partial_sums, {});
    results.push_back(
        {.tag = job->spec.tag,
         .error = std::exchange(job->error, {}),
         .checksum = std::reduce(partial_sums.begin(), partial_sums.end(), job->checksum.load()),
         .packed_size = packed ? job->spec.packed->spill_at(*job->spilled) : 0});
    job->spec = {};
    job->trace = {};
    job->context.reset();
    job->bounce_slot.reset();
    spare_.push_back(std::move(job));
  }
  std::erase(running_, nullptr);
  std::erase_if(uploads_, [](const CachedUpload& cached) { return cached.plan.expired(); });
}

bool Executor::needs_polling() const {
  return std::ranges::any_of(running_, [](const auto& job) { return job->spec.device.is_gpu(); });
}

}  // namespace kvferry::detail
