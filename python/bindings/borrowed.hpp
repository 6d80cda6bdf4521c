// Reads a Python array's address and shape with little overhead, for top-k and the hot cache.
#pragma once

#include <nanobind/ndarray.h>

#include <array>
#include <cstdint>
#include <optional>

#include "bindings.hpp"
#include "kvferry/cache.hpp"

namespace kvferry::python {

DType to_dtype(nb::dlpack::dtype type);
Device to_device(int type, int index);
Array import_array(nb::handle object);

/// A vector or matrix, valid for one call. If its framework has DLPack's C exchange interface,
/// borrowing takes a fraction of a microsecond; otherwise it goes through Python.
class Borrowed {
 public:
  /// Throws, citing `name`, unless the array has `axes` axes (1 or 2) and each row is contiguous.
  Borrowed(nb::handle array, const char* name, int axes);

  /// The current stream of the array's framework, on the array's device.
  [[nodiscard]] Stream current_stream() const;

  void* data = nullptr;
  DType dtype;
  Device device;
  bool read_only = false;
  std::int64_t rows = 0;
  std::int64_t columns = 1;
  std::int64_t row_stride = 1;

 private:
  struct Exchange;

  static const Exchange* exchange_of(nb::handle array);
  void measure(const std::int64_t* shape, const std::int64_t* strides, int found, int axes);

  nb::handle array_;
  const char* name_;
  const Exchange* exchange_;
  std::optional<Array> imported_;
};

}  // namespace kvferry::python
