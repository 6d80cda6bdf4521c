#include "copy/executor.hpp"

#include <algorithm>
#include <numeric>
#include <thread>
#include <utility>

#include "copy/cpu/sum_cells.hpp"
#include "copy/host_plan.hpp"
#include "copy/launch.hpp"
#include "runtime/require.hpp"

namespace kvferry::detail {

Executor::Executor(ContextPool& contexts, Doorbell& doorbell, std::size_t depth)
    : contexts_(&contexts), doorbell_(&doorbell), depth_(depth) {
  running_.reserve(depth);
  for (std::size_t i = 0; i < depth; ++i) spare_.push_back(std::make_unique<Job>());
}

Executor::~Executor() {
  for (const auto& job : running_) {
    while (!has_ended(*job)) std::this_thread::yield();
  }
  while (on_pool_.load() > 0) std::this_thread::yield();
}

void Executor::Job::run(std::size_t task) noexcept {
  if (work.sum) {
    checksum += cpu::sum_cells(*work.plan, part(task));
  } else {
    PlanBatch::run(task);
  }
}

void Executor::Job::finished() noexcept {
  Executor& owner = *executor;
  done.store(true);
  owner.doorbell_->ring();
  --owner.on_pool_;
}

void Executor::start(Work work) {
  if (spare_.empty()) spare_.push_back(std::make_unique<Job>());
  Job& job = *running_.emplace_back(std::move(spare_.back()));
  spare_.pop_back();
  job.executor = this;
  job.trace = Trace(work.name);
  job.work = std::move(work);
  job.done.store(false);
  job.checksum.store(0);
  try {
    if (job.work.device.is_gpu()) {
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
  const Work& work = job.work;
  const std::size_t tasks = job.prepare(*work.plan, work.chunk, work.packed);
  // Handing over a single task takes longer than running it.
  if (tasks <= 1) {
    job.run(0);
    job.done.store(true);
    return;
  }
  ThreadPool& pool = ThreadPool::shared();
  ++on_pool_;
  pool.submit(job, tasks);
}

void Executor::start_on_gpu(Job& job) {
  const Work& work = job.work;
  const int device = work.device.index;
  const gpu::DeviceScope scope(device);
  if (prepared_gpus_.insert(device).second) contexts_->reserve(device, depth_);
  if (work.sum) {
    sum_on_gpu(job);
    return;
  }
  job.context = contexts_->acquire(device);
  const Stream stream = work.packed == nullptr ? job.context->stream() : lane_of(work);
  if (work.to_host) {
    Stats unused;
    try {
      enqueue_host_plan(
          *work.plan,
          {.gpu = device, .direction = Direction::to_host, .stream = stream, .policy = {}}, {},
          unused);
    } catch (const std::exception&) {
      job.error = current_error();  // It has not ended before what was enqueued has.
    }
  } else {
    gpu::launch_plan(*work.plan, work.chunk, work.packed, image_on_gpu(work, stream), device,
                     stream);
  }
  gpu::record(job.context->event(), stream);
}

// The parts lie in pinned memory, ahead of the plan's image on its way to the GPU.
void Executor::sum_on_gpu(Job& job) {
  constexpr std::size_t kPartsBytes = gpu::kMostSumParts * sizeof(std::uint64_t);
  const std::span<const std::byte> image = job.work.plan->image();
  const std::size_t room = kPartsBytes + image.size();
  job.context = contexts_->acquire(job.work.device.index, room);
  const Stream stream = job.context->stream();
  std::byte* pinned = job.context->pinned(room);
  std::byte* uploaded = job.context->scratch(room);
  std::ranges::copy(image, pinned + kPartsBytes);
  gpu::copy_async(uploaded, pinned + kPartsBytes, image.size(), stream);
  auto* parts = reinterpret_cast<std::uint64_t*>(pinned);
  job.parts = {parts, gpu::launch_sum(*job.work.plan, uploaded, parts, stream)};
  gpu::record(job.context->event(), stream);
}

// Chunks of one phase run in order: side by side they would all end late, and nothing could follow.
Stream Executor::lane_of(const Work& work) {
  ContextPool::Lease& lane = lanes_[{work.device.index, work.name}];
  if (!lane) lane = contexts_->acquire(work.device.index);
  return lane->stream();
}

// A large plan is uploaded once for all its chunks.
const std::byte* Executor::image_on_gpu(const Work& work, Stream stream) {
  if (!gpu::needs_upload(*work.plan)) return nullptr;
  for (const Uploaded& known : uploads_) {
    if (known.plan.lock() != work.plan) continue;
    known.upload.order(stream);
    return known.upload.image();
  }
  uploads_.push_back(
      {.plan = work.plan, .upload = Upload(*work.plan, *contexts_, work.device.index, stream)});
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
    if (!has_ended(*job)) continue;
    const auto parts = std::exchange(job->parts, {});
    results.push_back({.tag = job->work.tag,
                       .error = std::exchange(job->error, {}),
                       .checksum = std::reduce(parts.begin(), parts.end(), job->checksum.load())});
    job->work = {};
    job->trace = {};
    job->context.reset();
    spare_.push_back(std::move(job));
  }
  std::erase(running_, nullptr);
  std::erase_if(uploads_, [](const Uploaded& known) { return known.plan.expired(); });
}

bool Executor::needs_polling() const {
  return std::ranges::any_of(running_, [](const auto& job) { return job->work.device.is_gpu(); });
}

}  // namespace kvferry::detail
