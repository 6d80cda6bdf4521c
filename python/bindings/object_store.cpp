#include "object_store.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <utility>
#include <vector>

namespace kvferry::python {
namespace {

using detail::store::TierObject;
using detail::store::TierStatus;

class PythonObjectStore final : public detail::store::ObjectStore {
 public:
  explicit PythonObjectStore(nb::object adapter) : adapter_(std::move(adapter)) {}
  ~PythonObjectStore() override {
    const nb::gil_scoped_acquire gil;
    adapter_.reset();
  }
  PythonObjectStore(const PythonObjectStore&) = delete;
  PythonObjectStore& operator=(const PythonObjectStore&) = delete;
  PythonObjectStore(PythonObjectStore&&) = delete;
  PythonObjectStore& operator=(PythonObjectStore&&) = delete;

  bool join(std::span<std::byte> pool) override {
    return call<bool>("join", reinterpret_cast<std::uintptr_t>(pool.data()), pool.size());
  }
  void find(std::span<TierObject> objects) override {
    set_statuses(objects, call<std::vector<TierStatus>>("find", names_of(objects)));
  }
  void get(std::span<TierObject> objects) override { transfer("get", objects); }
  void put(std::span<TierObject> objects, bool replace) override {
    transfer(replace ? "replace" : "put", objects);
  }
  bool erase(const std::string& prefix) override { return call<bool>("erase", prefix); }

 private:
  /// An exception is printed, and gives an empty result.
  template <typename Result, typename... Arguments>
  Result call(const char* method, const Arguments&... arguments) const {
    const nb::gil_scoped_acquire gil;
    try {
      return nb::cast<Result>(adapter_.attr(method)(arguments...));
    } catch (nb::python_error& error) {
      error.discard_as_unraisable(method);
    } catch (const nb::cast_error&) {
      PySys_WriteStderr("kvferry: the cluster's adapter gave a wrong type from %s\n", method);
    }
    return {};
  }

  static std::vector<std::string> names_of(std::span<const TierObject> objects) {
    std::vector<std::string> names;
    for (const TierObject& object : objects) names.push_back(object.name);
    return names;
  }

  static void set_statuses(std::span<TierObject> objects, const std::vector<TierStatus>& statuses) {
    const bool answered = statuses.size() == objects.size();
    for (std::size_t i = 0; i < objects.size(); ++i)
      objects[i].status = answered ? statuses[i] : TierStatus::unreachable;
  }

  void transfer(const char* method, std::span<TierObject> objects) const {
    std::vector<std::uintptr_t> addresses;
    std::vector<std::size_t> sizes;
    for (const TierObject& object : objects) {
      addresses.push_back(reinterpret_cast<std::uintptr_t>(object.data.data()));
      sizes.push_back(object.data.size());
    }
    set_statuses(objects,
                 call<std::vector<TierStatus>>(method, names_of(objects), addresses, sizes));
  }

  nb::object adapter_;
};

}  // namespace

std::shared_ptr<detail::store::ObjectStore> wrap_object_store(nb::object adapter) {
  return std::make_shared<PythonObjectStore>(std::move(adapter));
}

void bind_object_store(nb::module_& module) {
  nb::enum_<TierStatus>(module, "TierStatus")
      .value("ok", TierStatus::ok)
      .value("missing", TierStatus::missing)
      .value("unreachable", TierStatus::unreachable)
      .value("damaged", TierStatus::damaged)
      .value("full", TierStatus::full);
}

}  // namespace kvferry::python
