#include "runtime/os/shared_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <utility>

namespace kvferry::detail {

// The size is sealed, because a process that shrank the file would make all others crash.
UniqueFd create_shared_file(const char* label, std::uint64_t bytes) {
  // Past this limit, ftruncate would also raise a signal that ends the process.
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur)
    fail(ErrorCode::system, "could not make ", bytes, " B of shared memory: `ulimit -f` allows ",
         limit.rlim_cur, " B");
  UniqueFd file(memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  require_system(file.valid() && ftruncate(file.get(), static_cast<off_t>(bytes)) == 0 &&
                     fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0,
                 "make ", bytes, " B of shared memory");
  return file;
}

std::byte* map_shared_file(const UniqueFd& file, std::uint64_t bytes) {
  struct stat status{};
  require_system(fstat(file.get(), &status) == 0, "map ", bytes, " B of shared memory");
  const int seals = fcntl(file.get(), F_GET_SEALS);
  require(seals >= 0 && (seals & F_SEAL_SHRINK) != 0 && std::cmp_less_equal(bytes, status.st_size),
          "the shared memory is smaller than ", bytes, " B, or could become so");
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  require_system(data != MAP_FAILED, "map ", bytes, " B of shared memory");
  madvise(data, bytes, MADV_HUGEPAGE);
  madvise(data, bytes, MADV_DONTDUMP);
  return static_cast<std::byte*>(data);
}

}  // namespace kvferry::detail
