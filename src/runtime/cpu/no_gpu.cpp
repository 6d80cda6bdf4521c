// The GPU seam in a build without CUDA: whatever would touch a GPU says why it cannot.
#include "runtime/gpu.hpp"
#include "runtime/require.hpp"

namespace kvferry {

int gpu_count() noexcept { return 0; }

namespace detail::gpu {
namespace {

[[noreturn]] void absent() {
  fail(ErrorCode::system,
       "this build of kvferry has no GPU support; build it again with nvcc on the PATH");
}

}  // namespace

const Properties& properties(int) { absent(); }
RelaxedCaptureScope::RelaxedCaptureScope() noexcept = default;
RelaxedCaptureScope::~RelaxedCaptureScope() = default;
void select(int) { absent(); }
DeviceScope::DeviceScope(int) { absent(); }
DeviceScope::~DeviceScope() = default;
void* allocate(std::size_t) { absent(); }
void deallocate(void*) noexcept {}
void* allocate_pinned(std::size_t) { absent(); }
void deallocate_pinned(void*) noexcept {}
void copy_async(void*, const void*, std::size_t, Stream) { absent(); }
void pin(void*, std::size_t) { absent(); }
void unpin(void*) noexcept {}
std::optional<Pinned> pinned_around(std::uintptr_t) { absent(); }
std::optional<int> pinned_through(std::uintptr_t) { return std::nullopt; }
void copy_batch(void**, void**, std::size_t*, std::size_t, Stream) { absent(); }
void write_word(Stream, std::uint32_t*, std::uint32_t) { absent(); }
void wait_for_word(Stream, const std::uint32_t*, std::uint32_t) { absent(); }
Stream create_stream() { absent(); }
void destroy(Stream) noexcept {}
int device_of(Stream) { absent(); }
bool idle(Stream) { absent(); }
std::uint64_t capture_of(Stream) { absent(); }
std::vector<Partition> partition(int, int, bool) { absent(); }
void synchronize(Stream) { absent(); }
Event create_event(bool) { absent(); }
void destroy(Event) noexcept {}
void record(Event, Stream) { absent(); }
bool reached(Event) { absent(); }
void synchronize(Event) { absent(); }
void wait(Stream, Event) { absent(); }
double seconds_between(Event, Event) { absent(); }
Allocation allocation_of(std::uintptr_t) { absent(); }
std::string export_allocation(Allocation) { absent(); }
Allocation import_allocation(const std::string&) { absent(); }
void close_import(Allocation, int) noexcept {}
bool is_segment(std::uintptr_t) { absent(); }
UniqueFd export_segment(Allocation) { absent(); }
SegmentRange::SegmentRange(std::size_t, int device) : device_(device) { absent(); }
SegmentRange::~SegmentRange() = default;
// NOLINTBEGIN(readability-convert-member-functions-to-static): only without CUDA.
void SegmentRange::append(const UniqueFd&, std::size_t) { absent(); }
Allocation SegmentRange::open() const { absent(); }
// NOLINTEND(readability-convert-member-functions-to-static)
bool can_reach(int, int) { absent(); }
void reach(int) { absent(); }
std::uint64_t begin_range(const char*) noexcept { return 0; }
void end_range(std::uint64_t) noexcept {}

}  // namespace detail::gpu
}  // namespace kvferry
