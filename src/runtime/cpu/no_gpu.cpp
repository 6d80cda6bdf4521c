// Implements runtime/gpu.hpp in a build without CUDA: every call that needs a GPU throws.
#include "runtime/gpu.hpp"
#include "runtime/require.hpp"

namespace kvferry {

int gpu_count() noexcept { return 0; }

namespace detail::gpu {
namespace {

[[noreturn]] void fail_without_gpu() {
  fail(ErrorCode::system,
       "this build of kvferry has no GPU support; build it again with nvcc on the PATH");
}

}  // namespace

const Properties& properties(int) { fail_without_gpu(); }
RelaxedCaptureScope::RelaxedCaptureScope() noexcept = default;
RelaxedCaptureScope::~RelaxedCaptureScope() = default;
std::optional<int> current_device() noexcept { return std::nullopt; }
void select(int) { fail_without_gpu(); }
DeviceScope::DeviceScope(int) { fail_without_gpu(); }
DeviceScope::~DeviceScope() = default;
void* allocate(std::size_t) { fail_without_gpu(); }
void deallocate(void*) noexcept {}
void* allocate_pinned(std::size_t) { fail_without_gpu(); }
void deallocate_pinned(void*) noexcept {}
void copy_async(void*, const void*, std::size_t, Stream) { fail_without_gpu(); }
void pin(void*, std::size_t) { fail_without_gpu(); }
void unpin(void*) noexcept {}
std::optional<PinnedRange> find_pinned_range(std::uintptr_t) { fail_without_gpu(); }
std::optional<int> pinned_through(std::uintptr_t) { return std::nullopt; }
void copy_batch(void**, void**, std::size_t*, std::size_t, Stream) { fail_without_gpu(); }
void write_word(Stream, std::uint32_t*, std::uint32_t) { fail_without_gpu(); }
void wait_for_word(Stream, const std::uint32_t*, std::uint32_t) { fail_without_gpu(); }
Stream create_stream() { fail_without_gpu(); }
void destroy(Stream) noexcept {}
int device_of(Stream) { fail_without_gpu(); }
bool idle(Stream) { fail_without_gpu(); }
std::uint64_t capture_id(Stream) { fail_without_gpu(); }
std::vector<Partition> partition(int, int, bool) { fail_without_gpu(); }
void synchronize(Stream) { fail_without_gpu(); }
Event create_event(bool) { fail_without_gpu(); }
void destroy(Event) noexcept {}
void record(Event, Stream) { fail_without_gpu(); }
bool reached(Event) { fail_without_gpu(); }
void synchronize(Event) { fail_without_gpu(); }
void wait(Stream, Event) { fail_without_gpu(); }
double seconds_between(Event, Event) { fail_without_gpu(); }
Allocation allocation_of(std::uintptr_t) { fail_without_gpu(); }
std::string export_allocation(Allocation) { fail_without_gpu(); }
Allocation import_allocation(const std::string&) { fail_without_gpu(); }
void close_import(Allocation, int) noexcept {}
bool is_vmm_segment(std::uintptr_t) { fail_without_gpu(); }
UniqueFd export_vmm_segment(Allocation) { fail_without_gpu(); }
VmmMapping::VmmMapping(std::size_t, int device) : device_(device) { fail_without_gpu(); }
VmmMapping::~VmmMapping() = default;
// NOLINTBEGIN(readability-convert-member-functions-to-static): only without CUDA.
void VmmMapping::append(const UniqueFd&, std::size_t) { fail_without_gpu(); }
Allocation VmmMapping::open() const { fail_without_gpu(); }
// NOLINTEND(readability-convert-member-functions-to-static)
bool can_access_peer(int, int) { fail_without_gpu(); }
void enable_peer_access(int) { fail_without_gpu(); }
std::uint64_t begin_range(const char*) noexcept { return 0; }
void end_range(std::uint64_t) noexcept {}

}  // namespace detail::gpu
}  // namespace kvferry
