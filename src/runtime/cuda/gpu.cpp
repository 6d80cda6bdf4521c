// Implements the devices, memory, streams, events and profiler ranges of runtime/gpu.hpp on CUDA.
#include "runtime/gpu.hpp"

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <nvtx3/nvToolsExt.h>

#include <cstring>
#include <iomanip>
#include <map>
#include <mutex>
#include <utility>

#include "runtime/cuda/driver.hpp"

namespace kvferry {

int gpu_count() noexcept {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  cudaGetLastError();
  return 0;
}

namespace detail::gpu {
namespace {

struct Driver {
  decltype(cuCtxGetCurrent)* get_context =
      entry_point<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  decltype(cuCtxSetCurrent)* set_context =
      entry_point<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
};

const Driver& driver() {
  static const Driver table;
  return table;
}

cudaEvent_t native(Event event) { return static_cast<cudaEvent_t>(event.handle); }

bool finished(cudaError_t status) {
  if (status == cudaErrorNotReady) return false;
  check(status, "finish its work");
  return true;
}

// Uses the driver API, because the runtime's equivalent would create a CUDA context.
int exchange_capture_mode(int mode) noexcept {
  using Exchange = decltype(cuThreadExchangeStreamCaptureMode);
  static Exchange* const exchange = []() -> Exchange* {
    try {
      return entry_point<Exchange>("cuThreadExchangeStreamCaptureMode");
    } catch (const std::exception&) {
      return nullptr;
    }
  }();
  auto native = static_cast<CUstreamCaptureMode>(mode);
  if (exchange != nullptr) exchange(&native);
  return native;
}

nvtxDomainHandle_t domain() {
  static auto* const handle = nvtxDomainCreateA("kvferry");
  return handle;
}

}  // namespace

const Properties& properties(int device) {
  static std::mutex mutex;
  static auto& known = *new std::map<int, Properties>;  // Agents may outlive static destructors.
  const std::scoped_lock lock(mutex);
  if (const auto found = known.find(device); found != known.end()) return found->second;
  cudaDeviceProp native{};
  check(cudaGetDeviceProperties(&native, device), "query GPU ", device);
  const std::string pci_address =
      concat(std::hex, std::setfill('0'), std::setw(4), native.pciDomainID, ':', std::setw(2),
             native.pciBusID, ':', std::setw(2), native.pciDeviceID, ".0");
  return known[device] = {
             .name = native.name,
             .uuid = std::string(native.uuid.bytes, sizeof native.uuid.bytes),
             .pci_address = pci_address,
             .sm_count = native.multiProcessorCount,
             .shared_bytes_per_block = static_cast<std::uint32_t>(native.sharedMemPerBlockOptin)};
}

RelaxedCaptureScope::RelaxedCaptureScope() noexcept
    : previous_(exchange_capture_mode(CU_STREAM_CAPTURE_MODE_RELAXED)) {}

RelaxedCaptureScope::~RelaxedCaptureScope() { exchange_capture_mode(previous_); }

std::optional<int> current_device() noexcept {
  try {
    CUdevice device = 0;
    if (entry_point<decltype(cuCtxGetDevice)>("cuCtxGetDevice")(&device) == CUDA_SUCCESS)
      return device;
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): there is no driver.
  }
  return std::nullopt;
}

void select(int device) { check(cudaSetDevice(device), "select GPU ", device); }

// Saves the current context, not the device: cudaGetDevice reports 0 on a thread that has no
// device, and restoring device 0 would create a context there.
DeviceScope::DeviceScope(int device) {
  CUcontext previous = nullptr;
  driver().get_context(&previous);
  // Fast path: most callers are already on the device, and a short top-k would notice the cost.
  thread_local std::pair<int, CUcontext> selected{-1, nullptr};
  if (selected == std::pair(device, previous)) return;
  previous_ = previous;
  select(device);
  driver().get_context(&selected.second);
  selected.first = device;
}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has loaded the driver.
DeviceScope::~DeviceScope() {
  if (previous_ != nullptr) driver().set_context(static_cast<CUcontext>(previous_));
}

void* allocate(std::size_t bytes) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes), "allocate ", bytes, " B");
  return memory;
}

// A garbage collector may free memory at any time, and must not break a graph's capture.
void deallocate(void* memory) noexcept {
  const RelaxedCaptureScope scope;
  cudaFree(memory);
}

void* allocate_pinned(std::size_t bytes) {
  void* memory = nullptr;
  check(cudaHostAlloc(&memory, bytes, cudaHostAllocPortable | cudaHostAllocMapped), "pin ", bytes,
        " B");
  return memory;
}

void deallocate_pinned(void* memory) noexcept {
  const RelaxedCaptureScope scope;
  cudaFreeHost(memory);
}

void copy_async(void* to, const void* from, std::size_t bytes, Stream stream) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, native(stream)), "copy ", bytes, " B");
}

Stream create_stream() {
  int lowest = 0;
  int highest = 0;
  check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "query stream priorities");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest), "create a stream");
  return {stream};
}

void destroy(Stream stream) noexcept { cudaStreamDestroy(native(stream)); }

int device_of(Stream stream) {
  int device = 0;
  check(cudaStreamGetDevice(native(stream), &device), "query a stream");
  return device;
}

bool idle(Stream stream) { return finished(cudaStreamQuery(native(stream))); }

std::uint64_t capture_id(Stream stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;
  check(cudaStreamGetCaptureInfo(native(stream), &status, &id), "query a stream");
  return status == cudaStreamCaptureStatusNone ? 0 : id + 1;
}

void synchronize(Stream stream) { check(cudaStreamSynchronize(native(stream)), "finish a stream"); }

Event create_event(bool timed) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, timed ? cudaEventDefault : cudaEventDisableTiming),
        "create an event");
  return {event};
}

void destroy(Event event) noexcept { cudaEventDestroy(native(event)); }

void record(Event event, Stream stream) {
  check(cudaEventRecord(native(event), native(stream)), "record an event");
}

bool reached(Event event) {
  const RelaxedCaptureScope scope;
  return finished(cudaEventQuery(native(event)));
}

void synchronize(Event event) { check(cudaEventSynchronize(native(event)), "wait for an event"); }

void wait(Stream stream, Event event) {
  check(cudaStreamWaitEvent(native(stream), native(event)), "order a stream after an event");
}

double seconds_between(Event start, Event stop) {
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, native(start), native(stop)), "time two events");
  return milliseconds * 1e-3;
}

std::uint64_t begin_range(const char* name) noexcept {
  nvtxEventAttributes_t attributes{};
  attributes.version = NVTX_VERSION;
  attributes.size = sizeof attributes;
  attributes.messageType = NVTX_MESSAGE_TYPE_ASCII;
  attributes.message.ascii = name;
  return nvtxDomainRangeStartEx(domain(), &attributes);
}

void end_range(std::uint64_t range) noexcept { nvtxDomainRangeEnd(domain(), range); }

}  // namespace detail::gpu
}  // namespace kvferry
