#pragma once

#include <unistd.h>

namespace kvferry::detail {

/// Detects that an object is used in a forked child, which inherits the object but not its threads.
class ForkGuard {
 public:
  [[nodiscard]] bool forked() const { return process_ != getpid(); }

 private:
  pid_t process_ = getpid();
};

}  // namespace kvferry::detail
