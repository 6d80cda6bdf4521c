#include "operands.hpp"

#include "runtime/require.hpp"

namespace kvferry::python {

using detail::require;

std::int64_t to_integer(nb::handle value, const char* name) {
  if (PyLong_CheckExact(value.ptr())) {
    int overflow = 0;
    const std::int64_t number = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
    if (overflow == 0) return number;
  }
  return nb::cast<std::int64_t>(
      nb::module_::import_("kvferry._checks").attr("integer")(value, name));
}

const Borrowed& Operands::borrow(nb::handle array, const char* name, int axes) {
  return held_.at(count_++).emplace(array, name, axes);
}

void Operands::require_beside(const Borrowed& array, const char* name) const {
  require(array.device == device_, name, " is on ", array.device, ", but ", anchor_, " is on ",
          device_);
}

Integers Operands::integers(nb::handle array, const char* name, int axes) {
  if (array.is_none()) return {};
  const Borrowed& own = borrow(array, name, axes);
  require(own.dtype.name == "int32" || own.dtype.name == "int64", name, " is ", own.dtype.name,
          "; expected int32 or int64");
  require_beside(own, name);
  Integers integers;
  integers.data = own.data;
  integers.item_bytes = static_cast<int>(own.dtype.bytes);
  integers.rows = own.rows;
  integers.columns = own.columns;
  integers.row_stride = own.row_stride;
  return integers;
}

const Borrowed& Operands::result(nb::handle array, std::int64_t rows, std::int64_t columns) {
  const Borrowed& out = borrow(array, "out", 2);
  require(out.dtype.name == "int32", "out is ", out.dtype.name, "; expected int32");
  require(out.rows == rows && out.columns == columns, "out has shape [", out.rows, ", ",
          out.columns, "]; expected [", rows, ", ", columns, "]");
  require(!out.read_only, "out is read-only");
  require(out.row_stride != 0 || rows == 0 || columns == 0, "the rows of out overlap");
  require_beside(out, "out");
  return out;
}

}  // namespace kvferry::python
