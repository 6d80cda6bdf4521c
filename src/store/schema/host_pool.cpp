#include "store/schema/host_pool.hpp"

#include <fcntl.h>
#include <sys/mman.h>

#include <utility>

namespace kvferry::detail::store {
namespace {

// The size is sealed, because a client that shrank the file would make all other clients crash.
UniqueFd create_sealed_file(std::uint64_t bytes) {
  UniqueFd file(memfd_create("kvferry-store", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  require_system(file.valid() && ftruncate(file.get(), static_cast<off_t>(bytes)) == 0 &&
                     fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0,
                 "make a pool of ", bytes, " B");
  return file;
}

std::byte* map_shared(int file, std::uint64_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  require_system(data != MAP_FAILED, "map a pool of ", bytes, " B");
  madvise(data, bytes, MADV_HUGEPAGE);
  madvise(data, bytes, MADV_DONTDUMP);
  return static_cast<std::byte*>(data);
}

}  // namespace

HostPool::HostPool(std::uint64_t bytes) : HostPool(create_sealed_file(bytes), bytes) {}

HostPool::HostPool(UniqueFd file, std::uint64_t bytes)
    : file_(std::move(file)), bytes_(bytes), data_(map_shared(file_.get(), bytes)) {}

HostPool::~HostPool() { munmap(data_, bytes_); }

}  // namespace kvferry::detail::store
