#include "transport/tcp/socket_owner.hpp"

#include <netinet/in.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <cstring>
#include <fstream>
#include <iomanip>
#include <sstream>
#include <string>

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

}  // namespace

// TCP has no SO_PEERCRED, but the kernel's table of sockets has each one's owner.
bool is_own_users_socket(const Address& client) {
  const std::string wanted = proc_net_format(client);
  std::ifstream table(client.ipv6() ? "/proc/net/tcp6" : "/proc/net/tcp");
  bool found = false;
  for (std::string line; std::getline(table, line);) {
    std::string local, state, skipped;  // NOLINT(readability-isolate-declaration)
    uid_t owner = 0;
    std::istringstream(line) >> skipped >> local >> skipped >> state >> skipped >> skipped >>
        skipped >> owner;
    // State 01 is "established". In other states the table lacks the owner.
    if (local != wanted || state != "01") continue;
    if (owner != geteuid()) return false;
    found = true;
  }
  return found;
}

}  // namespace kvferry::detail
