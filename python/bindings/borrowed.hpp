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

/// A vector or matrix, for the length of one call. Where its framework has DLPack's exchange
/// interface this takes a fraction of a microsecond; otherwise it goes through Python.
class Borrowed {
 public:
  /// Throws, naming it, unless it has `axes` axes, 1 or 2, and a matrix's rows are contiguous.
  Borrowed(nb::handle array, const char* name, int axes);

  /// That of its framework, on its device.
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
