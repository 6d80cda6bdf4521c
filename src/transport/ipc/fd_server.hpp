// Passing the file descriptors of a cache's segments to other processes of the same user.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <string>
#include <thread>

#include "runtime/os/unix_socket.hpp"

namespace kvferry::detail {

/// Serves on a thread of its own. Each descriptor is made when it is asked for and closed at once,
/// since a large cache has more segments than a process may have files open.
class Lender {
 public:
  /// What it throws, `borrow` throws.
  using Supply = std::function<Descriptor(std::uint64_t cache, std::uint64_t segment)>;

  explicit Lender(Supply supply);
  ~Lender();
  Lender(const Lender&) = delete;
  Lender& operator=(const Lender&) = delete;
  Lender(Lender&&) = delete;
  Lender& operator=(Lender&&) = delete;

  [[nodiscard]] const std::string& name() const { return name_.text; }

 private:
  void serve();
  void answer(UnixSocket socket) const;

  Supply supply_;
  AbstractName name_;
  UnixListener listener_;
  std::atomic<bool> stopping_{false};
  std::jthread thread_;
};

Descriptor borrow(const std::string& lender, std::uint64_t cache, std::uint64_t segment);

}  // namespace kvferry::detail
