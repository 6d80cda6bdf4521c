#include "transport/ucx/ucx_api.hpp"

#include <algorithm>
#include <span>
#include <string_view>

#include "runtime/require.hpp"

namespace kvferry::detail {
namespace {

constexpr unsigned kOldestMinor = 16;

UcxApi open_ucx(const std::string& path) {
  UcxApi api;
  api.library = SharedLibrary(path, {.name = "UCX",
                                     .built_with = KVFERRY_UCX_LIBRARY,
                                     .on_system = "libucp.so.0",
                                     .remedy = "install it, or name a libucp.so in ucx_library"});
#define KVFERRY_FIND(name) api.library.find(api.name, #name);
  KVFERRY_UCX_FUNCTIONS(KVFERRY_FIND)
#undef KVFERRY_FIND
  unsigned major = 0;
  unsigned minor = 0;
  unsigned release = 0;
  api.ucp_get_version(&major, &minor, &release);
  if (major == 1 && minor < kOldestMinor) {
    fail(ErrorCode::system, "UCX is version ", major, '.', minor, "; expected 1.", kOldestMinor,
         " or later");
  }
  return api;
}

}  // namespace

const UcxApi& UcxApi::load(const std::string& path) {
  return load_once(path, "ucx_library", open_ucx);
}

bool UcxApi::has_verbs() const {
  uct_component_h* components = nullptr;
  unsigned count = 0;
  check(uct_query_components(&components, &count), "list its components");
  const bool found =
      std::ranges::any_of(std::span(components, count), [this](uct_component_h each) {
        uct_component_attr_t attributes{};
        attributes.field_mask = UCT_COMPONENT_ATTR_FIELD_NAME;
        return uct_component_query(each, &attributes) == UCS_OK &&
               std::string_view(attributes.name) == "ib";
      });
  uct_release_component_list(components);
  return found;
}

void UcxApi::check(ucs_status_t status, const std::string& doing) const {
  if (status != UCS_OK)
    fail(ErrorCode::system, "UCX could not ", doing, ": ", ucs_status_string(status));
}

}  // namespace kvferry::detail
