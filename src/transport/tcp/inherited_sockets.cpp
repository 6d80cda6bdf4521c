#include "transport/tcp/inherited_sockets.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <list>
#include <mutex>
#include <optional>
#include <string>

#include "runtime/os/unique_fd.hpp"
#include "runtime/require.hpp"

namespace kvferry::detail {
namespace {

struct ForkRegistry {
  std::mutex mutex;
  std::list<Address> addresses;
  bool inherited = false;
};

ForkRegistry& fork_registry();

std::optional<Address> socket_address(int socket, decltype(&getsockname) query) {
  sockaddr_storage found{};
  socklen_t size = sizeof found;
  if (query(socket, reinterpret_cast<sockaddr*>(&found), &size) != 0) return std::nullopt;
  if (found.ss_family != AF_INET && found.ss_family != AF_INET6) return std::nullopt;
  return Address(found);
}

bool is_registered(int socket) {
  const std::optional<Address> near = socket_address(socket, getsockname);
  if (!near) return false;
  const std::optional<Address> far = socket_address(socket, getpeername);
  return std::ranges::any_of(fork_registry().addresses, [&](const Address& address) {
    const auto same = [&](const Address& end) {
      return end.port() == address.port() && end.text() == address.text();
    };
    return same(*near) || (far && same(*far)) ||
           (near->port() == address.port() && address.wildcard());
  });
}

// UCX does not expose its descriptors, so search all open ones. Each match is replaced by /dev/null
// rather than closed, so that its number is not reused before UCX might close it.
void enter_child() noexcept {
  ForkRegistry& state = fork_registry();
  const std::scoped_lock lock(std::adopt_lock, state.mutex);
  if (state.addresses.empty()) return;
  state.inherited = true;
  try {
    const UniqueFd dev_null(open("/dev/null", O_RDWR | O_CLOEXEC));
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
      const int socket = std::stoi(entry.path().filename());
      if (is_registered(socket)) dup3(dev_null.get(), socket, O_CLOEXEC);
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): peers then time out instead.
  }
}

ForkRegistry& fork_registry() {
  static ForkRegistry& state = *[] {
    auto* made = new ForkRegistry;  // Agents may outlive static destructors.
    pthread_atfork([] { fork_registry().mutex.lock(); }, [] { fork_registry().mutex.unlock(); },
                   enter_child);
    return made;
  }();
  return state;
}

}  // namespace

std::shared_ptr<void> close_in_forked_children(const Address& address) {
  ForkRegistry& state = fork_registry();
  std::unique_lock lock(state.mutex);
  const auto entry = state.addresses.insert(state.addresses.end(), address);
  lock.unlock();
  return {nullptr, [&state, entry](void* /*unused*/) {
            const std::scoped_lock again(state.mutex);
            state.addresses.erase(entry);
          }};
}

void require_unforked() {
  require(!fork_registry().inherited,
          "this process was forked while an agent was open, and UCX cannot work in it; fork before "
          "making an agent, or spawn the process");
}

}  // namespace kvferry::detail
