#pragma once

#include <unistd.h>

namespace kvferry::detail {

/// The process that made an object. A forked child has the object, but not its threads.
class ForkGuard {
 public:
  [[nodiscard]] bool forked() const { return process_ != getpid(); }

 private:
  pid_t process_ = getpid();
};

}  // namespace kvferry::detail
