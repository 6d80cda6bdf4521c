// The choice between direct and staged is pure, so its GPU cases run without a GPU.
#include "transfer/protocol/path_choice.hpp"

#include "support/checks.hpp"

namespace kvferry::test {
namespace {

detail::PathInputs mapped_gpu_source() {
  return {.source = Device::gpu(0), .mapped = std::make_shared<detail::CacheData>()};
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

}  // namespace
}  // namespace kvferry::test
