#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include "kvferry/export.hpp"

namespace kvferry {

enum class ErrorCode : std::uint8_t {
  invalid_argument,  ///< The call's own arguments are invalid.
  mismatch,          ///< The two sides disagree, or the sources do not cover the destination.
  timeout,           ///< No progress for too long, or an offer expired.
  peer_lost,         ///< The peer cannot be reached, went away, or broke the protocol.
  cancelled,         ///< One of the two sides cancelled the transfer.
  system,            ///< The GPU, UCX or the operating system failed.
};

/// Every error that kvferry throws or reports.
class KVFERRY_API Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}

  [[nodiscard]] ErrorCode code() const noexcept { return code_; }

 private:
  ErrorCode code_;
};

}  // namespace kvferry
