// Converts and checks the integer arguments of top-k and the hot cache.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "borrowed.hpp"
#include "kvferry/integers.hpp"

namespace kvferry::python {

/// Converts any Python integer. A plain `int` takes a fast path of a few nanoseconds.
std::int64_t to_integer(nb::handle value, const char* name);

/// Borrows the integer arrays of one call, five at most, which must all be on one device.
class Operands {
 public:
  /// `anchor` is the name, for error messages, of the argument that determines `device`.
  Operands(Device device, const char* anchor) : device_(device), anchor_(anchor) {}

  /// Returns an empty Integers if `array` is None.
  Integers integers(nb::handle array, const char* name, int axes);
  /// Borrows the argument `out`, which must be a writable int32 matrix of this shape.
  const Borrowed& result(nb::handle array, std::int64_t rows, std::int64_t columns);

 private:
  const Borrowed& borrow(nb::handle array, const char* name, int axes);
  void require_beside(const Borrowed& array, const char* name) const;

  Device device_;
  const char* anchor_;
  std::array<std::optional<Borrowed>, 5> held_;
  std::size_t count_ = 0;
};

}  // namespace kvferry::python
