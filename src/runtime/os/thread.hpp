#pragma once

#include <pthread.h>

#include <system_error>
#include <thread>
#include <utility>

#include "runtime/require.hpp"

namespace kvferry::detail {

/// Starts a thread that tools show as `name`, which has at most 15 characters. Throws an `Error` if
/// the system refuses.
template <typename Body>
std::jthread start_thread(const char* name, Body body) {
  try {
    return std::jthread([name, body = std::move(body)]() mutable {
      pthread_setname_np(pthread_self(), name);
      body();
    });
  } catch (const std::system_error& error) {
    fail(ErrorCode::system, "could not start the thread ", name, ": ", error.code().message());
  }
}

}  // namespace kvferry::detail
