#pragma once

#include <cstddef>
#include <functional>
#include <span>

#include "layout/plan.hpp"
#include "runtime/context_pool.hpp"

namespace kvferry::detail {

/// A kernel's input in device memory, for inputs that are too large for the launch parameters.
class Upload {
 public:
  /// An empty upload, as for a small plan.
  Upload() = default;
  /// Uploads the plan's image if `needs_upload(plan)`, and orders `stream` after the upload. Call
  /// within a `DeviceScope`.
  Upload(const Plan& plan, ContextPool& contexts, int device, Stream stream);
  /// Uploads `bytes`, and orders `stream` after the upload.
  Upload(std::span<const std::byte> bytes, ContextPool& contexts, int device, Stream stream);

  /// Uploads `bytes` that `fill` writes, and orders `stream` after the upload.
  Upload(std::size_t bytes, const std::function<void(std::byte*)>& fill, ContextPool& contexts,
         int device, Stream stream);

  [[nodiscard]] std::byte* image() const { return image_; }
  /// The pinned memory that was uploaded. Work that `keep_alive_for` covers may write results
  /// there.
  [[nodiscard]] std::byte* pinned() const { return context_->pinned(0); }
  /// Makes another stream wait for the upload.
  void enqueue_wait(Stream stream) const;
  /// Keeps the image valid for the work now on `stream`, even if this object is destroyed.
  void keep_alive_for(Stream stream) const;

 private:
  ContextPool::PooledContext context_;
  std::byte* image_ = nullptr;
};

}  // namespace kvferry::detail
