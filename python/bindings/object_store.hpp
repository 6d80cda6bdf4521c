#pragma once

#include <memory>

#include "bindings.hpp"
#include "store/cluster/object_store.hpp"

namespace kvferry::python {

/// Passes each call on to a Python object with the methods of `kvferry._cluster.mooncake.Mooncake`.
/// The store must be closed before the interpreter exits.
std::shared_ptr<detail::store::ObjectStore> wrap_object_store(nb::object adapter);

void bind_object_store(nb::module_& module);

}  // namespace kvferry::python
