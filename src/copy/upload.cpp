#include "copy/upload.hpp"

#include <algorithm>

#include "copy/launch.hpp"
#include "runtime/require.hpp"

namespace kvferry::detail {

Upload::Upload(const Plan& plan, ContextPool& contexts, int device, Stream stream) {
  if (!gpu::needs_upload(plan)) return;
  const std::span<const std::byte> image = plan.image();
  require(!gpu::capturing(stream), "a graph can capture a plan of up to ",
          gpu::kMaxInlineImageBytes, " B, and this one has ", image.size(),
          " B; copy fewer tokens or layers in each call");
  *this = Upload(image, contexts, device, stream);
}

Upload::Upload(std::span<const std::byte> bytes, ContextPool& contexts, int device, Stream stream)
    : Upload(
          bytes.size(), [&](std::byte* pinned) { std::ranges::copy(bytes, pinned); }, contexts,
          device, stream) {}

Upload::Upload(std::size_t bytes, const std::function<void(std::byte*)>& fill,
               ContextPool& contexts, int device, Stream stream) {
  // A minimum size, so that a slightly larger upload does not have to allocate and stall the GPU.
  const std::size_t capacity = std::max<std::size_t>(bytes, 64U << 10U);
  context_ = contexts.acquire(device, capacity);
  std::byte* pinned = context_->pinned(capacity);
  image_ = context_->scratch(capacity);
  fill(pinned);
  // Upload on the context's own stream, so that the upload overlaps the caller's earlier work.
  gpu::copy_async(image_, pinned, bytes, context_->stream());
  keep_alive_for(context_->stream());
  enqueue_wait(stream);
}

void Upload::enqueue_wait(Stream stream) const {
  if (context_) gpu::wait(stream, context_->event());
}

void Upload::keep_alive_for(Stream stream) const {
  if (context_) gpu::record(context_->event(), stream);
}

}  // namespace kvferry::detail
