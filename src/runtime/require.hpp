// Checks that throw `Error`, with messages concatenated from their arguments.
#pragma once

#include <cstdint>
#include <sstream>
#include <string>

#include "kvferry/device.hpp"
#include "kvferry/error.hpp"

namespace kvferry {

inline std::ostream& operator<<(std::ostream& out, Device device) {
  return device.is_gpu() ? out << "cuda:" << device.index : out << "cpu";
}

}  // namespace kvferry

namespace kvferry::detail {

template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return std::move(out).str();
}

template <typename... Parts>
[[noreturn, gnu::cold]] void fail(ErrorCode code, const Parts&... parts) {
  throw Error(code, concat(parts...));
}

/// Throws `invalid_argument` unless `holds`. The message is built only on failure.
template <typename... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) fail(ErrorCode::invalid_argument, parts...);
}

/// Throws `mismatch` unless `holds`: for checks that two sides agree.
template <typename... Parts>
void require_match(bool holds, const Parts&... parts) {
  if (!holds) fail(ErrorCode::mismatch, parts...);
}

/// Throws `invalid_argument` unless `least <= value <= most`. `what...` names the value.
template <typename... Parts>
void require_within(std::int64_t value, std::int64_t least, std::int64_t most,
                    const Parts&... what) {
  require(value >= least && value <= most, what..., " is ", value, "; expected ", least, " to ",
          most);
}

/// Converts the exception being handled to an `Error`. Call only within a catch block.
inline Error current_error() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::exception& error) {
    return {ErrorCode::system, error.what()};
  }
}

}  // namespace kvferry::detail
