// Implements the pinned-memory calls of runtime/gpu.hpp on CUDA.
#include <array>
#include <cstdint>

#include "runtime/cuda/driver.hpp"
#include "runtime/gpu.hpp"

namespace kvferry::detail::gpu {
namespace {

CUdeviceptr device_address(const std::uint32_t* word) {
  return reinterpret_cast<CUdeviceptr>(word);
}

template <std::size_t Count>
CUresult look_up(std::array<CUpointer_attribute, Count> names, std::array<void*, Count> values,
                 std::uintptr_t address) {
  static auto* const query =
      entry_point<decltype(cuPointerGetAttributes)>("cuPointerGetAttributes");
  return query(Count, names.data(), values.data(), address);
}

}  // namespace

void pin(void* memory, std::size_t bytes) {
  check(cudaHostRegister(memory, bytes, cudaHostRegisterPortable | cudaHostRegisterMapped), "pin ",
        bytes, " B");
}

void unpin(void* memory) noexcept {
  const RelaxedCaptureScope scope;
  if (cudaHostUnregister(memory) != cudaSuccess) cudaGetLastError();
}

std::optional<PinnedRange> find_pinned_range(std::uintptr_t address) {
  const std::array names{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                         CU_POINTER_ATTRIBUTE_RANGE_SIZE, CU_POINTER_ATTRIBUTE_DEVICE_POINTER};
  unsigned type = 0;
  CUdeviceptr start = 0;
  std::size_t bytes = 0;
  CUdeviceptr mapped = 0;
  const std::array<void*, names.size()> values{&type, &start, &bytes, &mapped};
  check_driver(look_up(names, values, address), "look up an address");
  if (type != CU_MEMORYTYPE_HOST || mapped == 0 || address - start >= bytes) return std::nullopt;
  return PinnedRange{.start = start, .stop = start + bytes, .gpu_offset = mapped - address};
}

std::optional<int> pinned_through(std::uintptr_t address) {
  unsigned type = 0;
  int device = -1;
  const CUresult status =
      look_up<2>({CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL},
                 {&type, &device}, address);
  if (status != CUDA_SUCCESS || type != CU_MEMORYTYPE_HOST || device < 0) return std::nullopt;
  return device;
}

void copy_batch(void** to, void** from, std::size_t* sizes, std::size_t count, Stream stream) {
  cudaMemcpyAttributes attributes{};
  attributes.srcAccessOrder = cudaMemcpySrcAccessOrderStream;
  std::size_t first = 0;
#if CUDART_VERSION >= 13000
  const cudaError_t status =
      cudaMemcpyBatchAsync(to, from, sizes, count, &attributes, &first, 1, native(stream));
#else
  std::size_t failed = 0;
  const cudaError_t status =
      cudaMemcpyBatchAsync(to, from, sizes, count, &attributes, &first, 1, &failed, native(stream));
#endif
  check(status, "copy a batch of ", count, " fragments");
}

void write_word(Stream stream, std::uint32_t* word, std::uint32_t value) {
  static auto* const write = entry_point<decltype(cuStreamWriteValue32)>("cuStreamWriteValue32");
  check_driver(write(native(stream), device_address(word), value, CU_STREAM_WRITE_VALUE_DEFAULT),
               "write a word from a stream");
}

void wait_for_word(Stream stream, const std::uint32_t* word, std::uint32_t value) {
  static auto* const wait = entry_point<decltype(cuStreamWaitValue32)>("cuStreamWaitValue32");
  check_driver(wait(native(stream), device_address(word), value, CU_STREAM_WAIT_VALUE_GEQ),
               "order a stream after a word");
}

}  // namespace kvferry::detail::gpu
