// The choice between direct and staged is pure, so its GPU cases run without a GPU.
#include "transfer/protocol/path_choice.hpp"

#include "support/checks.hpp"

namespace kvferry::test {
namespace {

/// Two GPUs and a mapped cache. The sender has the smaller host chunks, and the receiver the
/// smaller device chunks.
detail::PathInputs mapped_gpu_source() {
  return {.source = Device::gpu(0),
          .destination = Device::gpu(1),
          .mapped = std::make_shared<detail::CacheData>(),
          .sender_limits = {.host_bytes = 1024, .device_bytes = 16384},
          .receiver_limits = {.host_bytes = 2048, .device_bytes = 8192}};
}

detail::StagedPath staged_path_for(const detail::PathInputs& inputs) {
  return std::get<detail::StagedPath>(detail::choose_path(inputs));
}

TEST(PathChoice, AMappedCacheIsReadDirectly) {
  detail::PathInputs inputs = mapped_gpu_source();
  EXPECT_EQ(std::get<detail::DirectPath>(detail::choose_path(inputs)).mapped, inputs.mapped);
  inputs.source = Device::cpu();
  inputs.option = Path::direct;
  EXPECT_TRUE(detail::should_map(inputs.option, inputs.source));
  EXPECT_TRUE(std::holds_alternative<detail::DirectPath>(detail::choose_path(inputs)));
}

TEST(PathChoice, AStagedPathGivesTheFirstReasonThatApplies) {
  detail::PathInputs inputs = mapped_gpu_source();
  inputs.mapped = nullptr;
  EXPECT_EQ(staged_path_for(inputs).reason, "the source's cache is gone");
  inputs.mapping_error.emplace(ErrorCode::system, "the mapping failed");
  EXPECT_EQ(staged_path_for(inputs).reason, "the mapping failed");
  inputs.source = Device::cpu();
  EXPECT_FALSE(detail::should_map(inputs.option, inputs.source));
  EXPECT_EQ(staged_path_for(inputs).reason, "the source's cache is in host memory");
  inputs.option = Path::staged;
  EXPECT_EQ(staged_path_for(inputs).reason, "the receiver's path is \"staged\"");
}

TEST(PathChoice, ChunksStayInDeviceMemoryOnlyIfBothCachesAndTheLinkAllowIt) {
  using Kind = detail::Memory::Kind;
  detail::PathInputs inputs = mapped_gpu_source();
  inputs.option = Path::staged;
  const auto expect_chunks = [&](detail::Memory memory, std::uint64_t max_bytes) {
    const detail::StagedPath path = staged_path_for(inputs);
    EXPECT_TRUE(path.memory == memory);
    EXPECT_EQ(path.max_chunk_bytes, max_bytes);
  };
  expect_chunks({.kind = Kind::pinned, .gpu = 1}, 1024);
  inputs.link_carries_device_memory = true;
  expect_chunks({.kind = Kind::device, .gpu = 1}, 8192);
  inputs.source = Device::cpu();
  expect_chunks({.kind = Kind::pinned, .gpu = 1}, 1024);
  inputs.source = Device::gpu(0);
  inputs.destination = Device::cpu();
  expect_chunks({}, 1024);
}

}  // namespace
}  // namespace kvferry::test
