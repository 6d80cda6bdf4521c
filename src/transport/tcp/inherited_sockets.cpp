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

struct Withheld {
  std::mutex mutex;
  std::list<Address> addresses;
  bool inherited = false;
};

Withheld& withheld();

std::optional<Address> end_of(int socket, decltype(&getsockname) query) {
  sockaddr_storage found{};
  socklen_t size = sizeof found;
  if (query(socket, reinterpret_cast<sockaddr*>(&found), &size) != 0) return std::nullopt;
  if (found.ss_family != AF_INET && found.ss_family != AF_INET6) return std::nullopt;
  return Address(found);
}

bool is_withheld(int socket) {
  const std::optional<Address> near = end_of(socket, getsockname);
  if (!near) return false;
  const std::optional<Address> far = end_of(socket, getpeername);
  return std::ranges::any_of(withheld().addresses, [&](const Address& address) {
    const auto same = [&](const Address& end) {
      return end.port() == address.port() && end.text() == address.text();
    };
    return same(*near) || (far && same(*far)) ||
           (near->port() == address.port() && address.wildcard());
  });
}

// UCX does not tell its descriptors. Their numbers stay taken, in case it should ever close them.
void enter_child() noexcept {
  Withheld& state = withheld();
  const std::scoped_lock lock(std::adopt_lock, state.mutex);
  if (state.addresses.empty()) return;
  state.inherited = true;
  try {
    const UniqueFd nothing(open("/dev/null", O_RDWR | O_CLOEXEC));
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
      const int socket = std::stoi(entry.path().filename());
      if (is_withheld(socket)) dup3(nothing.get(), socket, O_CLOEXEC);
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): peers then time out instead.
  }
}

Withheld& withheld() {
  static Withheld& state = *[] {
    auto* made = new Withheld;  // Agents may outlive static destructors.
    pthread_atfork([] { withheld().mutex.lock(); }, [] { withheld().mutex.unlock(); }, enter_child);
    return made;
  }();
  return state;
}

}  // namespace

std::shared_ptr<void> withhold_from_children(const Address& address) {
  Withheld& state = withheld();
  std::unique_lock lock(state.mutex);
  const auto entry = state.addresses.insert(state.addresses.end(), address);
  lock.unlock();
  return {nullptr, [&state, entry](void* /*nothing*/) {
            const std::scoped_lock again(state.mutex);
            state.addresses.erase(entry);
          }};
}

void require_unforked() {
  require(!withheld().inherited,
          "this process was forked while an agent was open, and UCX cannot work in it; fork before "
          "making an agent, or spawn the process");
}

}  // namespace kvferry::detail
