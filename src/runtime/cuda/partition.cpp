// Implements the SM partitions of runtime/gpu.hpp as CUDA green contexts.
#include <memory>
#include <vector>

#include "runtime/cuda/driver.hpp"
#include "runtime/gpu.hpp"

namespace kvferry::detail::gpu {
namespace {

constexpr unsigned kGreenContextAbi = 12050;  // The first with cuGreenCtxStreamCreate.

#define KVFERRY_GREEN(name) entry_point<decltype(name), kGreenContextAbi>(#name)

struct GreenContext {
  GreenContext() = default;
  ~GreenContext() {
    if (stream != nullptr) {
      cudaStreamSynchronize(stream);
      cudaStreamDestroy(stream);
    }
    if (context != nullptr) destroy(context);
  }
  GreenContext(const GreenContext&) = delete;
  GreenContext& operator=(const GreenContext&) = delete;
  GreenContext(GreenContext&&) = delete;
  GreenContext& operator=(GreenContext&&) = delete;

  decltype(cuGreenCtxDestroy)* destroy = KVFERRY_GREEN(cuGreenCtxDestroy);
  CUgreenCtx context = nullptr;
  CUstream stream = nullptr;
};

Partition make_partition(CUdevice device, CUdevResource& sms) {
  CUdevResourceDesc description = nullptr;
  check_driver(KVFERRY_GREEN(cuDevResourceGenerateDesc)(&description, &sms, 1), "describe SMs");
  auto green = std::make_shared<GreenContext>();
  check_driver(KVFERRY_GREEN(cuGreenCtxCreate)(&green->context, description, device,
                                               CU_GREEN_CTX_DEFAULT_STREAM),
               "make a green context");
  check_driver(KVFERRY_GREEN(cuGreenCtxStreamCreate)(&green->stream, green->context,
                                                     CU_STREAM_NON_BLOCKING, 0),
               "make a green context's stream");
  return {.sm_count = sms.sm.smCount, .stream = {green->stream}, .owner = green};
}

}  // namespace

std::vector<Partition> partition(int device, int count, bool split_sm_groups) {
  CUdevice native = 0;
  check_driver(KVFERRY_GREEN(cuDeviceGet)(&native, device), "find the GPU");
  CUdevResource all{};
  check_driver(KVFERRY_GREEN(cuDeviceGetDevResource)(native, &all, CU_DEV_RESOURCE_TYPE_SM),
               "list the GPU's SMs");
  const unsigned flags = split_sm_groups ? CU_DEV_SM_RESOURCE_SPLIT_IGNORE_SM_COSCHEDULING : 0;
  const auto wanted = static_cast<unsigned>(count);
  std::vector<CUdevResource> parts(wanted);

  // CUDA rounds a partition's size up to its granularity, so search for the largest request whose
  // result does not exceed an equal share.
  const unsigned share = all.sm.smCount / wanted;
  for (unsigned size = share; size > 0; --size) {
    unsigned made = wanted - 1;
    const CUresult status = KVFERRY_GREEN(cuDevSmResourceSplitByCount)(parts.data(), &made, &all,
                                                                       &parts.back(), flags, size);
    if (status != CUDA_SUCCESS || made != wanted - 1 || parts.front().sm.smCount > share) continue;
    std::vector<Partition> partitions;
    partitions.reserve(wanted);
    for (CUdevResource& part : parts) partitions.push_back(make_partition(native, part));
    return partitions;
  }
  fail(ErrorCode::invalid_argument, "the ", all.sm.smCount, " SMs of GPU ", device,
       " cannot be cut into ", count, split_sm_groups ? " balanced" : " strict", " partitions");
}

}  // namespace kvferry::detail::gpu
