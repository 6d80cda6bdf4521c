#include "transport/address.hpp"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>

#include <array>
#include <charconv>
#include <cstdint>
#include <cstring>
#include <memory>
#include <string_view>

#include "runtime/require.hpp"

namespace kvferry::detail {
namespace {

constexpr std::size_t kMaxAddressBytes = 300;

const sockaddr_in& v4(const sockaddr_storage& storage) {
  return reinterpret_cast<const sockaddr_in&>(storage);
}

const sockaddr_in6& v6(const sockaddr_storage& storage) {
  return reinterpret_cast<const sockaddr_in6&>(storage);
}

Address make_address(const sockaddr* host, int port) {
  sockaddr_storage storage{};
  std::memcpy(&storage, host,
              host->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6));
  // Both families keep the port in the same place.
  reinterpret_cast<sockaddr_in&>(storage).sin_port = htons(static_cast<std::uint16_t>(port));
  return Address(storage);
}

Address with_one_loopback(const Address& address) {
  if (address.ipv6() || !address.loopback()) return address;
  sockaddr_in loopback{};
  loopback.sin_family = AF_INET;
  loopback.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  return make_address(reinterpret_cast<const sockaddr*>(&loopback), address.port());
}

}  // namespace

Address::Address(const sockaddr_storage& storage) : storage_(storage) {
  auto& own = reinterpret_cast<sockaddr_in&>(storage_);
  if (ipv6() && IN6_IS_ADDR_V4MAPPED(&v6(storage).sin6_addr)) {
    own.sin_family = AF_INET;
    own.sin_addr.s_addr = v6(storage).sin6_addr.s6_addr32[3];
  }
}

Address Address::parse(const std::string& text, const char* what) {
  require(text.size() <= kMaxAddressBytes && text.find('\0') == std::string::npos, what,
          " is no address: expected \"host:port\" of up to ", kMaxAddressBytes, " characters");
  std::string host = text;
  std::uint16_t port = 0;
  const std::size_t colon = text.rfind(':');
  if (colon != std::string::npos && (text.find(':') == colon || text[colon - 1] == ']')) {
    const std::string_view digits = std::string_view(text).substr(colon + 1);
    const auto [end, status] = std::from_chars(digits.begin(), digits.end(), port);
    require(status == std::errc{} && end == digits.end(), what, " is '", text,
            "'; expected \"host:port\" with a port up to 65535");
    host.resize(colon);
  }
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  // The resolver would take a bare port for an address.
  require(host.find_first_not_of("0123456789") != std::string::npos, what, " is '", text,
          R"('; expected a host, as in "10.0.0.1:5000", "0.0.0.0:5000" or "[::]:5000")");

  sockaddr_in numeric{};
  numeric.sin_family = AF_INET;
  if (inet_pton(AF_INET, host.c_str(), &numeric.sin_addr) == 1) {
    return with_one_loopback(make_address(reinterpret_cast<const sockaddr*>(&numeric), port));
  }
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  const int status = getaddrinfo(host.c_str(), nullptr, &hints, &found);
  require(status == 0, what, " is '", text, "', whose host is unknown: ", gai_strerror(status));
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> list(found, freeaddrinfo);
  // Both ends must pick the same family for a name that has two.
  const addrinfo* chosen = found;
  while (chosen->ai_family != AF_INET && chosen->ai_next != nullptr) chosen = chosen->ai_next;
  return with_one_loopback(
      make_address((chosen->ai_family == AF_INET ? chosen : found)->ai_addr, port));
}

socklen_t Address::size() const {
  return storage_.ss_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
}

int Address::port() const { return ntohs(v4(storage_).sin_port); }

bool Address::loopback() const {
  if (storage_.ss_family != AF_INET) return host() == "::1";
  return ntohl(v4(storage_).sin_addr.s_addr) >> 24U == IN_LOOPBACKNET;
}

std::string Address::host() const {
  std::array<char, INET6_ADDRSTRLEN> text{};
  const void* bits = &v6(storage_).sin6_addr;
  if (storage_.ss_family == AF_INET) bits = &v4(storage_).sin_addr;
  inet_ntop(storage_.ss_family, bits, text.data(), text.size());
  return text.data();
}

std::string Address::text() const {
  return (storage_.ss_family == AF_INET ? host() : "[" + host() + "]") + ":" +
         std::to_string(port());
}

Address Address::with_port(int port) const { return make_address(native(), port); }

Address Address::advertised() const {
  if (!wildcard()) return *this;
  ifaddrs* found = nullptr;
  getifaddrs(&found);
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> list(found, freeifaddrs);
  for (const ifaddrs* each = found; each != nullptr; each = each->ifa_next) {
    if (each->ifa_addr == nullptr || each->ifa_addr->sa_family != storage_.ss_family ||
        (each->ifa_flags & (IFF_RUNNING | IFF_LOOPBACK)) != IFF_RUNNING) {
      continue;
    }
    const Address own = make_address(each->ifa_addr, port());
    if (!own.host().starts_with("fe80:")) return own;
  }
  fail(ErrorCode::invalid_argument, "listen is ", text(), ", but this host has no ",
       ipv6() ? "IPv6" : "IPv4", " address apart from loopback");
}

}  // namespace kvferry::detail
