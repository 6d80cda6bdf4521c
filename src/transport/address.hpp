#pragma once

#include <sys/socket.h>

#include <string>

namespace kvferry::detail {

/// An IP address and port.
class Address {
 public:
  /// From "host", "host:port" or "[v6]:port"; resolves names. `what` names it in errors.
  /// All of 127.0.0.0/8 becomes 127.0.0.1, the only one of them that UCX has a device for.
  static Address parse(const std::string& text, const char* what);
  /// An IPv4 address that is mapped into IPv6 becomes itself again.
  explicit Address(const sockaddr_storage& storage);

  [[nodiscard]] const sockaddr* native() const {
    return reinterpret_cast<const sockaddr*>(&storage_);
  }
  [[nodiscard]] socklen_t size() const;
  [[nodiscard]] int port() const;
  [[nodiscard]] bool ipv6() const { return storage_.ss_family == AF_INET6; }
  [[nodiscard]] bool loopback() const;
  [[nodiscard]] bool wildcard() const { return host() == "0.0.0.0" || host() == "::"; }
  /// Numeric, and accepted by `parse`.
  [[nodiscard]] std::string text() const;
  /// Itself, or for a wildcard the first address of this host that others could reach.
  [[nodiscard]] Address advertised() const;

 private:
  [[nodiscard]] std::string host() const;

  sockaddr_storage storage_;
};

}  // namespace kvferry::detail
