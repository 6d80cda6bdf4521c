#include "copy/upload.hpp"

#include <cstring>

#include "copy/launch.hpp"
#include "runtime/require.hpp"

namespace kvferry::detail {

Upload::Upload(const Plan& plan, ContextPool& contexts, int device, Stream stream) {
  if (!gpu::needs_upload(plan)) return;
  const std::span<const std::byte> image = plan.image();
  require(!gpu::capturing(stream), "a graph can capture a plan of up to ",
          gpu::kMaxInlineImageBytes, " B, and this one has ", image.size(),
          " B; copy fewer tokens or layers in each call");
  context_ = contexts.acquire(device, image.size());
  std::byte* pinned = context_->pinned(image.size());
  image_ = context_->scratch(image.size());
  std::memcpy(pinned, image.data(), image.size());
  gpu::copy_async(image_, pinned, image.size(), stream);
  keep_for(stream);
}

void Upload::order(Stream stream) const {
  if (context_) gpu::wait(stream, context_->event());
}

void Upload::keep_for(Stream stream) const {
  if (context_) gpu::record(context_->event(), stream);
}

}  // namespace kvferry::detail
