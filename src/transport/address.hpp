#pragma once

#include <sys/socket.h>

#include <string>

namespace kvferry::detail {

/// An IP address and port.
class Address {
 public:
  /// Parses "host", "host:port" or "[v6]:port", and resolves host names. `what` names the argument
  /// in errors. All of 127.0.0.0/8 becomes 127.0.0.1, so that an agent has one loopback address.
  static Address parse(const std::string& text, const char* what);
  /// Converts an IPv4-mapped IPv6 address back to IPv4.
  explicit Address(const sockaddr_storage& storage);

  [[nodiscard]] const sockaddr* native() const {
    return reinterpret_cast<const sockaddr*>(&storage_);
  }
  [[nodiscard]] socklen_t size() const;
  [[nodiscard]] int port() const;
  [[nodiscard]] bool ipv6() const { return storage_.ss_family == AF_INET6; }
  [[nodiscard]] bool loopback() const;
  [[nodiscard]] bool wildcard() const { return host() == "0.0.0.0" || host() == "::"; }
  /// The numeric form, which `parse` accepts.
  [[nodiscard]] std::string text() const;
  [[nodiscard]] Address with_port(int port) const;
  /// The address to give to peers: this one, or for a wildcard, the first address of this host that
  /// other hosts could reach.
  [[nodiscard]] Address advertised() const;

 private:
  [[nodiscard]] std::string host() const;

  sockaddr_storage storage_;
};

}  // namespace kvferry::detail
