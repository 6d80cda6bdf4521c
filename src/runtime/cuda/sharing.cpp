// Implements the calls of runtime/gpu.hpp that share device memory with other processes and GPUs.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include "runtime/cuda/driver.hpp"
#include "runtime/gpu.hpp"

namespace kvferry::detail::gpu {
namespace {

#define KVFERRY_ENTRY(name) \
  decltype(::name)* name = entry_point<decltype(::name)>(#name)  // NOLINT(*-macro-parentheses)

struct Driver {
  KVFERRY_ENTRY(cuMemAddressFree);
  KVFERRY_ENTRY(cuMemAddressReserve);
  KVFERRY_ENTRY(cuMemExportToShareableHandle);
  KVFERRY_ENTRY(cuMemGetAddressRange);
  KVFERRY_ENTRY(cuMemImportFromShareableHandle);
  KVFERRY_ENTRY(cuMemMap);
  KVFERRY_ENTRY(cuMemRelease);
  KVFERRY_ENTRY(cuMemRetainAllocationHandle);
  KVFERRY_ENTRY(cuMemSetAccess);
  KVFERRY_ENTRY(cuMemUnmap);
};

const Driver& driver() {
  static const Driver table;
  return table;
}

}  // namespace

Allocation allocation_of(std::uintptr_t address) {
  CUdeviceptr base = 0;
  std::size_t bytes = 0;
  if (driver().cuMemGetAddressRange(&base, &bytes, address) != CUDA_SUCCESS) {
    fail(ErrorCode::system, "CUDA knows no allocation at 0x", std::hex, address);
  }
  return {.base = base, .bytes = bytes};
}

std::string export_allocation(Allocation allocation) {
  cudaIpcMemHandle_t handle{};
  check(cudaIpcGetMemHandle(&handle, reinterpret_cast<void*>(allocation.base)),
        "export the memory");
  return {handle.reserved, sizeof handle.reserved};
}

Allocation import_allocation(const std::string& handle) {
  cudaIpcMemHandle_t native{};
  require(handle.size() == sizeof native.reserved, "an IPC handle has ", handle.size(),
          " B; expected ", sizeof native.reserved);
  handle.copy(native.reserved, handle.size());
  void* base = nullptr;
  check(cudaIpcOpenMemHandle(&base, native, cudaIpcMemLazyEnablePeerAccess), "map the memory");
  const auto address = reinterpret_cast<std::uintptr_t>(base);
  try {
    const Allocation whole = allocation_of(address);
    return {.base = address, .bytes = whole.base + whole.bytes - address};
  } catch (const Error&) {
    cudaIpcCloseMemHandle(base);
    throw;
  }
}

// Only an agent's own threads close imports, so there is no device to restore.
void close_import(Allocation allocation, int device) noexcept {
  cudaSetDevice(device);
  cudaIpcCloseMemHandle(reinterpret_cast<void*>(allocation.base));
}

bool is_vmm_segment(std::uintptr_t address) {
  CUmemGenericAllocationHandle handle = 0;
  const bool found = driver().cuMemRetainAllocationHandle(
                         &handle, reinterpret_cast<void*>(address)) == CUDA_SUCCESS;
  if (found) driver().cuMemRelease(handle);
  return found;
}

UniqueFd export_vmm_segment(Allocation segment) {
  CUmemGenericAllocationHandle handle = 0;
  check_driver(driver().cuMemRetainAllocationHandle(&handle, reinterpret_cast<void*>(segment.base)),
               "find a segment");
  int file = -1;
  const CUresult status = driver().cuMemExportToShareableHandle(
      &file, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
  driver().cuMemRelease(handle);
  check_driver(status, "export a virtual-memory allocation as a file descriptor");
  return UniqueFd(file);
}

VmmMapping::VmmMapping(std::size_t bytes, int device) : device_(device) {
  CUdeviceptr base = 0;
  check_driver(driver().cuMemAddressReserve(&base, bytes, 0, 0, 0), "reserve addresses");
  whole_ = {.base = base, .bytes = bytes};
}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has loaded the driver.
VmmMapping::~VmmMapping() {
  cudaSetDevice(device_);
  for (const Allocation& segment : mapped_) driver().cuMemUnmap(segment.base, segment.bytes);
  driver().cuMemAddressFree(whole_.base, whole_.bytes);
}

void VmmMapping::append(const UniqueFd& segment, std::size_t bytes) {
  const std::uintptr_t at =
      mapped_.empty() ? whole_.base : mapped_.back().base + mapped_.back().bytes;
  CUmemGenericAllocationHandle handle = 0;
  check_driver(driver().cuMemImportFromShareableHandle(
                   &handle, reinterpret_cast<void*>(std::intptr_t{segment.get()}),
                   CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
               "import a segment");
  const CUresult status = driver().cuMemMap(at, bytes, 0, handle, 0);
  driver().cuMemRelease(handle);  // The mapping holds the memory.
  check_driver(status, "map a segment");
  mapped_.push_back({.base = at, .bytes = bytes});
}

Allocation VmmMapping::open() const {
  CUmemAccessDesc access{};
  access.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  access.location.id = device_;
  // Try read-only access first; some drivers support only read-write.
  access.flags = CU_MEM_ACCESS_FLAGS_PROT_READ;
  if (driver().cuMemSetAccess(whole_.base, whole_.bytes, &access, 1) == CUDA_SUCCESS) return whole_;
  access.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  check_driver(driver().cuMemSetAccess(whole_.base, whole_.bytes, &access, 1),
               "let this GPU read the segments");
  return whole_;
}

bool can_access_peer(int reader, int owner) {
  int can_access = 0;
  check(cudaDeviceCanAccessPeer(&can_access, reader, owner), "query GPU ", owner);
  return can_access != 0;
}

void enable_peer_access(int owner) {
  const cudaError_t status = cudaDeviceEnablePeerAccess(owner, 0);
  if (status != cudaErrorPeerAccessAlreadyEnabled) check(status, "reach GPU ", owner);
  cudaGetLastError();
}

}  // namespace kvferry::detail::gpu
