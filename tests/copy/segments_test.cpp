#include "kvferry/segments.hpp"

#include <algorithm>
#include <array>
#include <thread>

#include "copy/buffer_map.hpp"
#include "runtime/buffer.hpp"
#include "support/checks.hpp"
#include "support/pin.hpp"
#include "support/random.hpp"

namespace kvferry::test {
namespace {

using detail::Buffer;
using detail::copy_and_wait;

Array array_of(const Buffer& buffer, Device device) {
  return {.data = buffer.data(),
          .dtype = {.name = "uint8", .bytes = 1},
          .shape = {static_cast<std::int64_t>(buffer.size())},
          .device = device};
}

/// A buffer of random bytes, with a host copy of what the buffer should hold.
struct CheckedBuffer {
  CheckedBuffer(Device where, std::size_t bytes, std::uint64_t seed)
      : device(where), buffer(detail::Memory::of(where), bytes), expected(bytes) {
    Random random(seed);
    std::ranges::generate(expected, [&] { return static_cast<std::byte>(random.bits()); });
    copy_and_wait(buffer.data(), expected.data(), bytes, device);
  }

  [[nodiscard]] std::uint64_t at(std::size_t offset) const {
    return reinterpret_cast<std::uintptr_t>(buffer.data()) + offset;
  }
  [[nodiscard]] std::span<std::byte> memory() const { return {buffer.data(), buffer.size()}; }
  [[nodiscard]] bool as_expected() const {
    std::vector<std::byte> actual(expected.size());
    copy_and_wait(actual.data(), buffer.data(), actual.size(), device);
    return actual == expected;
  }

  Device device;
  Buffer buffer;
  std::vector<std::byte> expected;
};

struct Batch {
  void add(const CheckedBuffer& from, std::size_t source, CheckedBuffer& to,
           std::size_t destination, std::size_t bytes) {
    std::ranges::copy(std::span(from.expected).subspan(source, bytes),
                      to.expected.data() + destination);
    sources.push_back(from.at(source));
    destinations.push_back(to.at(destination));
    sizes.push_back(bytes);
  }

  /// Adds random segments that land in [first, stop) of `to`: adjacent or not, empty, and
  /// unaligned.
  void add_random(const CheckedBuffer& from, CheckedBuffer& to, std::size_t first, std::size_t stop,
                  Random& random) {
    const auto grain = static_cast<std::size_t>(random.among({1, 2, 4, 16, 16, 256}));
    const auto longest = static_cast<std::size_t>(random.among({2, 40, 3000})) * grain;
    for (std::size_t source = 0; sizes.size() < 3000;) {
      const std::size_t bytes = random.below(longest + 1) / grain * grain;
      if (!random.one_in(3) || source + bytes > from.expected.size()) {
        source = random.below(from.expected.size() - std::min(bytes, from.expected.size()) + 1) /
                 grain * grain;
        first += random.below(3) * grain;
      }
      if (first + bytes > stop || source + bytes > from.expected.size()) return;
      add(from, source, to, first, bytes);
      source += bytes;
      first += bytes;
    }
  }

  [[nodiscard]] Segments segments() const {
    return {.sources = sources, .destinations = destinations, .sizes = sizes};
  }

  std::vector<std::uint64_t> sources;
  std::vector<std::uint64_t> destinations;
  std::vector<std::uint64_t> sizes;
};

Buffers buffers_of(std::initializer_list<const CheckedBuffer*> buffers) {
  std::vector<Array> arrays;
  for (const CheckedBuffer* checked : buffers)
    arrays.push_back(array_of(checked->buffer, checked->device));
  return Buffers(arrays);
}

constexpr std::size_t kBytes = 3U << 19U;

class CopySegments : public OnEachDevice {};

TEST_P(CopySegments, RandomBatches) {
  const CheckedBuffer from(device(), kBytes, 1);
  CheckedBuffer to(device(), kBytes, 2);
  for (std::uint64_t seed = 0; seed < 40; ++seed) {
    Random random(seed);
    Batch batch;
    batch.add_random(from, to, 0, kBytes, random);
    EXPECT_LE(copy_segments(batch.segments(), buffers_of({&from, &to})).launches, 1U);
    ASSERT_TRUE(to.as_expected()) << "seed " << seed;
  }
  EXPECT_TRUE(from.as_expected());
}

TEST_P(CopySegments, ABadSegmentMovesNothing) {
  const CheckedBuffer from(device(), 4096, 1);
  const CheckedBuffer to(device(), 4096, 2);
  const auto call = [&](std::uint64_t source, std::uint64_t destination, std::uint64_t bytes) {
    return [&, source, destination, bytes] {
      const Batch batch{.sources = {from.at(0), source},
                        .destinations = {to.at(0), destination},
                        .sizes = {16, bytes}};
      copy_segments(batch.segments(), buffers_of({&from, &to}));
    };
  };
  EXPECT_TRUE(refused(call(from.at(4000), to.at(16), 97), {"segment 1", "97 B", "source", "96 B"}));
  EXPECT_TRUE(refused(call(from.at(16), to.at(4095), 2), {"destination", "after 1 B"}));
  EXPECT_TRUE(refused(call(from.at(16), to.at(16), ~0ULL - 8), {"segment 1"}));
  EXPECT_TRUE(refused(call(~0ULL - 8, to.at(16), 16), {"none of the buffers"}));
  EXPECT_TRUE(refused(call(0, to.at(16), 16), {"none of the buffers"}));
  EXPECT_TRUE(refused(call(to.at(100), to.at(110), 11), {"overlap"}));
  EXPECT_TRUE(to.as_expected());
}

TEST_P(CopySegments, ABatchForSeveralThreads) {
  const CheckedBuffer from(Device::cpu(), kBytes, 1);
  CheckedBuffer to(device(), kBytes, 2);
  const Pin pinned = device().is_gpu() ? pin(from.memory()) : Pin(nullptr, nullptr);
  Batch batch;
  for (std::size_t at = 0; at < kBytes; at += 16)
    batch.add(from, kBytes - 16 - at, to, at, at % 17);
  const Buffers buffers = buffers_of({&from, &to});
  EXPECT_EQ(copy_segments(batch.segments(), buffers).launches, 1U);
  EXPECT_TRUE(to.as_expected());
  batch.sources[0] = from.at(0);
  batch.sizes[0] = 16;
  batch.sizes[70000] = batch.sizes[40000] = kBytes;
  EXPECT_TRUE(refused([&] { copy_segments(batch.segments(), buffers); }, {"segment 40000"}));
  EXPECT_TRUE(to.as_expected());
}

TEST_P(CopySegments, OffsetsPast4GiB) {
  const CheckedBuffer from(Device::cpu(), 4096, 1);
  const Buffer large(detail::Memory::of(device()), (std::size_t{4} << 30U) + 8192);
  const std::uint64_t far = reinterpret_cast<std::uintptr_t>(large.data()) + large.size() - 4097;
  const Batch batch{.sources = {from.at(0), from.at(2001)},
                    .destinations = {far + 2095, far},
                    .sizes = {2001, 2095}};
  copy_segments(batch.segments(),
                Buffers({array_of(from.buffer, from.device), array_of(large, device())}));
  std::vector<std::byte> actual(4096);
  copy_and_wait(actual.data(), reinterpret_cast<void*>(far), actual.size(), device());
  std::ranges::rotate(actual, actual.begin() + 2095);
  EXPECT_EQ(actual, from.expected);
}

TEST_P(CopySegments, EightThreads) {
  std::array<bool, 8> ok{};
  {
    std::vector<std::jthread> threads;
    threads.reserve(ok.size());
    for (bool& thread_ok : ok) {
      threads.emplace_back([&thread_ok, seed = threads.size(), on = device()] {
        const CheckedBuffer from(Device::cpu(), 1U << 16U, seed);
        CheckedBuffer to(on, 1U << 16U, seed + 8);
        const Pin pinned =
            on.is_gpu() && seed % 2 == 0 ? pin(from.memory()) : Pin(nullptr, nullptr);
        Random random(seed);
        thread_ok = true;
        for (int round = 0; round < 20; ++round) {
          Batch batch;
          batch.add_random(from, to, 0, to.expected.size(), random);
          copy_segments(batch.segments(), buffers_of({&from, &to}));
          thread_ok = thread_ok && to.as_expected();
        }
      });
    }
  }
  EXPECT_EQ(std::ranges::count(ok, true), 8);
}

INSTANTIATE_TEST_SUITE_P(On, CopySegments, each_device(), device_name);

TEST(BufferMap, NeighboursMergeWithinABufferOnly) {
  std::array<std::byte, 300> memory{};
  const auto third = [&](std::size_t index) {
    return Array{
        .data = &memory.at(100 * index), .dtype = {.name = "uint8", .bytes = 1}, .shape = {100}};
  };
  const auto at = reinterpret_cast<std::uintptr_t>(memory.data());
  const Batch batch{.sources = {at + 80, 0, at + 90, at + 100},
                    .destinations = {at + 200, 0, at + 210, at + 220},
                    .sizes = {10, 0, 10, 10}};
  const auto all =
      detail::BufferMap({third(0), third(1), third(2)}).group_by_device(batch.segments());
  ASSERT_EQ(all.size(), 1U);
  ASSERT_EQ(all[0].segments.size(), 2U);
  EXPECT_EQ(all[0].segments[0].bytes, 20U);
}

using CopySegmentsGpu = NeedsGpu;

TEST_F(CopySegmentsGpu, RandomBatchesBothWaysHoweverMuchIsPinned) {
  const CheckedBuffer host_source(Device::cpu(), kBytes, 1);
  const CheckedBuffer gpu_source(Device::gpu(), kBytes, 2);
  CheckedBuffer host(Device::cpu(), kBytes, 3);
  CheckedBuffer gpu(Device::gpu(), kBytes, 4);
  const Buffers buffers = buffers_of({&host_source, &gpu_source, &host, &gpu});
  for (std::uint64_t seed = 0; seed < 48; ++seed) {
    std::vector<Pin> pins;
    for (const CheckedBuffer* checked : {&host_source, &std::as_const(host)}) {
      if ((seed & 1U) != 0) pins.push_back(pin(checked->memory().first(kBytes / 2)));
      if ((seed & 2U) != 0) pins.push_back(pin(checked->memory().subspan(kBytes / 2)));
    }
    Random random(seed);
    std::array<Batch, 3> parts;
    parts[0].add_random(host_source, gpu, 0, kBytes / 2, random);
    parts[1].add_random(gpu_source, gpu, kBytes / 2, kBytes, random);
    parts[2].add_random(gpu_source, host, kBytes / 2 - 4096, kBytes, random);
    Batch batch;
    for (const Batch& part : parts) {
      for (const auto list : {&Batch::sources, &Batch::destinations, &Batch::sizes}) {
        std::ranges::copy(part.*list, std::back_inserter(batch.*list));
      }
    }
    const auto method = static_cast<CopyMethod>(seed % 3);
    const Stats stats =
        copy_segments(batch.segments(), buffers, {}, {.policy = {.method = method}});
    ASSERT_TRUE(host.as_expected() && gpu.as_expected()) << "seed " << seed;
    if (pins.size() == 4 && method == CopyMethod::kernel) {
      EXPECT_EQ(stats.launches, 1U);
    }
  }
}

TEST_F(CopySegmentsGpu, TheMethodFollowsTheFragmentSize) {
  CheckedBuffer host(Device::cpu(), kBytes, 1);
  CheckedBuffer gpu(Device::gpu(), kBytes, 2);
  const Pin pinned = pin(host.memory());
  const auto run = [&](const CheckedBuffer& from, CheckedBuffer& to, std::size_t bytes,
                       std::size_t stride) {
    Batch batch;
    for (std::size_t at = 0; at + stride <= kBytes; at += stride) {
      batch.add(from, at, to, at + stride - bytes, bytes);
    }
    const Stats stats = copy_segments(
        batch.segments(), buffers_of({&host, &gpu}), {},
        {.policy = {.dma_bytes_to_gpu = 1 << 20, .dma_bytes_to_host = 1 << 17, .max_sms = 2}});
    EXPECT_TRUE(to.as_expected());
    EXPECT_EQ(stats.launches, 1U);
    EXPECT_EQ(stats.sms, stats.method == "kernel" ? 2U : 0U);
    return stats.method + ": " + stats.reason;
  };
  EXPECT_EQ(run(host, gpu, 256, 512), "kernel: fragments to the GPU average under 1048576 B");
  EXPECT_EQ(run(host, gpu, 1U << 17U, 1U << 18U),
            "kernel: fragments to the GPU average under 1048576 B");
  EXPECT_EQ(run(gpu, host, 1U << 17U, 1U << 18U),
            "dma: fragments to the host average at least 131072 B");
  EXPECT_EQ(run(host, gpu, 100, kBytes), "dma: it is one fragment");
  EXPECT_EQ(run(host, gpu, 256, 256), "dma: it is one fragment");
}

TEST_F(CopySegmentsGpu, MoreThanTheBounceBufferHolds) {
  constexpr std::size_t kMany = 17U << 20U;
  const CheckedBuffer from(Device::cpu(), kMany, 1);
  CheckedBuffer gpu(Device::gpu(), kMany, 2);
  CheckedBuffer back(Device::cpu(), kMany, 3);
  const Buffers buffers = buffers_of({&from, &gpu, &back});
  for (const auto& [source, destination] : {std::pair(&from, &gpu), {&gpu, &back}}) {
    Batch batch;
    batch.add(*source, 0, *destination, 1, 101);
    batch.add(*source, 103, *destination, 103, kMany - 103);
    const Stats stats = copy_segments(batch.segments(), buffers);
    EXPECT_EQ(stats.method, "bounce");
    EXPECT_EQ(stats.chunks, 2U);
    EXPECT_TRUE(destination->as_expected());
  }
}

}  // namespace
}  // namespace kvferry::test
