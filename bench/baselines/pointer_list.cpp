#include "baselines/pointer_list.hpp"

#include <algorithm>
#include <cstring>

#include "baselines/parallel.hpp"
#include "runtime/gpu.hpp"

namespace kvferry::baselines {

void PointerList::append(Fragment fragment) {
  auto* list = reinterpret_cast<Fragment*>(host_.data());
  if (count_ > 0) {
    Fragment& last = list[count_ - 1];
    if (last.from + last.bytes == fragment.from && last.to + last.bytes == fragment.to) {
      last.bytes += fragment.bytes;
      return;
    }
  }
  if ((count_ + 1) * sizeof(Fragment) > host_.size()) {
    Buffer larger({.kind = on_gpu_ ? Memory::Kind::pinned : Memory::Kind::host},
                  std::max<std::size_t>(2 * host_.size(), 1U << 20U));
    std::copy_n(host_.data(), count_ * sizeof(Fragment), larger.data());
    host_ = std::move(larger);
    list = reinterpret_cast<Fragment*>(host_.data());
  }
  list[count_++] = fragment;
}

void PointerList::build(const Plan& plan, const std::byte* linear) {
  count_ = 0;
  const PlanView view = plan.view(plan.whole(), linear);
  view.for_each_piece(plan.whole(), [&](const Piece& piece, std::uint32_t, std::uint32_t bytes) {
    const std::uint32_t row_bytes = piece.row_bytes.value;
    for (std::uint32_t flat_row = 0; flat_row < bytes / row_bytes; ++flat_row) {
      const AddressPair row = view.locate(piece, flat_row);
      for (std::uint32_t offset = 0; offset < row_bytes; offset += piece.run_bytes()) {
        const AddressPair delta = PlanView::within_row(piece, offset);
        append({.from = row.source + delta.source,
                .to = row.destination + delta.destination,
                .bytes = piece.run_bytes()});
      }
    }
  });
}

void PointerList::run() {
  if (!on_gpu_) {
    in_parallel(count_, [this](std::size_t start, std::size_t stop) {
      for (const Fragment& each : fragments().subspan(start, stop - start)) {
        std::memcpy(reinterpret_cast<void*>(each.to), reinterpret_cast<const void*>(each.from),
                    each.bytes);
      }
    });
    return;
  }
  if (device_.size() < host_.size()) device_ = Buffer(Memory::of(Device::gpu()), host_.size());
  gpu::copy_async(device_.data(), host_.data(), count_ * sizeof(Fragment), {});
  launch_list_kernel(reinterpret_cast<const Fragment*>(device_.data()), count_);
  gpu::synchronize(Stream{});
}

}  // namespace kvferry::baselines
