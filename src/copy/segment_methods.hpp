// The two methods by which a GPU copies segments: a kernel, and DMA. Call within a `DeviceScope`.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "copy/segment.hpp"
#include "kvferry/device.hpp"

namespace kvferry::detail {

/// How many SMs, up to `max_sms`, a kernel can keep busy with `bytes`.
unsigned sms_for(std::uint64_t bytes, int max_sms, int gpu);

/// A non-owning view of any number of segment lists.
struct SegmentLists {
  struct List {
    std::span<const Segment> segments;
    bool to_host = false;
  };

  void add(List list, std::uint64_t list_bytes) {
    lists.push_back(list);
    count += list.segments.size();
    bytes += list_bytes;
  }

  void add(const SegmentLists& more) {
    lists.insert(lists.end(), more.lists.begin(), more.lists.end());
    count += more.count;
    bytes += more.bytes;
  }

  std::vector<List> lists;
  std::size_t count = 0;
  std::uint64_t bytes = 0;  ///< Needed only by `enqueue_kernel`.
};

/// Enqueues one kernel of `blocks` blocks, each of which fills an SM.
void enqueue_kernel(const SegmentLists& segments, unsigned blocks, int gpu, Stream stream);
/// Enqueues one DMA batch. No segment may cross from one allocation or registration into another.
void enqueue_dma(const SegmentLists& segments, int gpu, Stream stream);

}  // namespace kvferry::detail
