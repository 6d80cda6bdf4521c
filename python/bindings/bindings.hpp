// The private module kvferry._core. The Python package checks the types of arguments first.
#pragma once

#include <nanobind/nanobind.h>

namespace kvferry::python {

namespace nb = nanobind;

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

void bind_arrays(nb::module_& module);
void bind_layout(nb::module_& module);
void bind_transfer(nb::module_& module);
void bind_bench(nb::module_& module);

}  // namespace kvferry::python
