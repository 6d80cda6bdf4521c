#include "transport/tcp/socket_owner.hpp"

#include <netinet/in.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <cstring>
#include <fstream>
#include <iomanip>
#include <optional>
#include <sstream>
#include <string>

#include "runtime/os/unique_fd.hpp"

namespace kvferry::detail {
namespace {

/// Formats an address as /proc/net/tcp does: 32-bit words in host byte order, then the port.
std::string proc_net_format(const Address& address) {
  std::array<std::uint32_t, 4> words{};
  if (address.ipv6()) {
    std::memcpy(words.data(), &reinterpret_cast<const sockaddr_in6*>(address.native())->sin6_addr,
                sizeof(in6_addr));
  } else {
    words[0] = reinterpret_cast<const sockaddr_in*>(address.native())->sin_addr.s_addr;
  }
  std::ostringstream text;
  text << std::hex << std::uppercase << std::setfill('0');
  for (std::size_t i = 0; i < (address.ipv6() ? words.size() : 1); ++i)
    text << std::setw(8) << words[i];
  text << ':' << std::setw(4) << address.port();
  return text.str();
}

/// The owner of the socket at `near` that is connected to `far`, if the kernel's table shows one.
std::optional<uid_t> find_owner(const Address& near, const Address& far) {
  const std::string ends = proc_net_format(near) + ' ' + proc_net_format(far);
  const char* path = near.ipv6() ? "/proc/net/tcp6" : "/proc/net/tcp";
  std::ifstream table(path);
  require_system(table.is_open(), "read ", path);
  for (std::string line; std::getline(table, line);) {
    const std::size_t found = line.find(ends);
    if (found == std::string::npos) continue;
    std::string skipped;
    uid_t owner = 0;
    std::uint64_t inode = 0;
    std::istringstream(line.substr(found + ends.size())) >> skipped >> skipped >> skipped >>
        skipped >> owner >> skipped >> inode;
    if (inode != 0) return owner;  // A socket that its process has closed shows as root's.
  }
  return std::nullopt;
}

}  // namespace

// TCP has no SO_PEERCRED, but the kernel's table of sockets has each one's owner. A reading of the
// table can miss a line while other sockets come and go.
void require_own_user(const Socket& socket) {
  constexpr int kReadings = 5;
  std::optional<uid_t> owner;
  for (int i = 0; i < kReadings && !owner; ++i)
    owner = find_owner(socket.peer_address(), socket.local_address());
  require_match(owner == geteuid(),
                "agents without a secret must belong to one user of one host; give both a secret");
}

}  // namespace kvferry::detail
