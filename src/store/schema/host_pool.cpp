#include "store/schema/host_pool.hpp"

#include <sys/mman.h>

#include <utility>

#include "runtime/os/shared_file.hpp"

namespace kvferry::detail::store {

HostPool::HostPool(std::uint64_t bytes)
    : HostPool(create_shared_file("kvferry-store", bytes), bytes) {}

HostPool::HostPool(UniqueFd file, std::uint64_t bytes)
    : file_(std::move(file)), bytes_(bytes), data_(map_shared_file(file_, bytes)) {}

HostPool::~HostPool() { munmap(data_, bytes_); }

}  // namespace kvferry::detail::store
