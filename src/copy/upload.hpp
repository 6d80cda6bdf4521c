#pragma once

#include <cstddef>
#include <functional>

#include "layout/plan.hpp"
#include "runtime/context_pool.hpp"

namespace kvferry::detail {

/// A kernel's instructions in device memory, for those that do not travel in its launch.
class Upload {
 public:
  /// Holds nothing, as suits a small plan.
  Upload() = default;
  /// Uploads it, ahead of `stream`, if the plan needs one. Call within the device's scope.
  Upload(const Plan& plan, ContextPool& contexts, int device, Stream stream);

  /// Likewise uploads `bytes`, which `fill` writes.
  Upload(std::size_t bytes, const std::function<void(std::byte*)>& fill, ContextPool& contexts,
         int device, Stream stream);

  [[nodiscard]] std::byte* image() const { return image_; }
  /// Orders another stream after the upload.
  void enqueue_wait(Stream stream) const;
  /// Lets the object be dropped while the work now on `stream` still reads the image.
  void keep_alive_for(Stream stream) const;

 private:
  ContextPool::Lease context_;
  std::byte* image_ = nullptr;
};

}  // namespace kvferry::detail
