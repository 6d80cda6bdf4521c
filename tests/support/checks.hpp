// Assertions and fixtures that all tests share.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kvferry/device.hpp"
#include "kvferry/error.hpp"
#include "kvferry/handle.hpp"
#include "layout/spec.hpp"

namespace kvferry::test {

constexpr Seconds kPatience{60};  // A timeout that only a failing test reaches.

using Words = std::vector<std::string_view>;

/// Succeeds if `error` is set, has `code`, and has all of `words` in its message.
testing::AssertionResult is_error(const std::optional<Error>& error, ErrorCode code,
                                  const Words& words = {});
testing::AssertionResult no_error(const std::optional<Error>& error);

std::optional<Error> error_of(const std::function<void()>& call);

inline testing::AssertionResult refused(const std::function<void()>& call, const Words& words) {
  return is_error(error_of(call), ErrorCode::invalid_argument, words);
}

inline testing::AssertionResult mismatched(const std::function<void()>& call, const Words& words) {
  return is_error(error_of(call), ErrorCode::mismatch, words);
}

/// Runs on the CPU and on a GPU. Every test that needs a GPU has "Gpu" in its name.
class OnEachDevice : public testing::TestWithParam<Device> {
 protected:
  void SetUp() override {
    if (device().is_gpu() && gpu_count() == 0) GTEST_SKIP() << "there is no GPU";
  }

  static Device device() { return GetParam(); }
  /// Fewer rounds on a GPU, where the tests also run under compute-sanitizer.
  static std::uint64_t rounds(std::uint64_t on_cpu) {
    return device().is_gpu() ? on_cpu / 5 : on_cpu;
  }
};

class NeedsGpu : public testing::Test {
 protected:
  void SetUp() override {
    if (gpu_count() == 0) GTEST_SKIP() << "there is no GPU";
  }
};

inline auto each_device() { return testing::Values(Device::cpu(), Device::gpu()); }

inline const char* device_name(const testing::TestParamInfo<Device>& info) {
  return info.param.is_gpu() ? "Gpu" : "Cpu";
}

}  // namespace kvferry::test
