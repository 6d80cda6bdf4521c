#include "runtime/os/cpu_affinity.hpp"

#include <fstream>
#include <sstream>

namespace kvferry::detail {

cpu_set_t parse_core_list(std::string_view list) {
  cpu_set_t cores{};
  std::istringstream text{std::string(list)};
  for (std::size_t first = 0; text >> first; text.ignore()) {
    std::size_t last = first;
    if (text.peek() == '-') text.ignore() >> last;
    for (; first <= last && first < CPU_SETSIZE; ++first) CPU_SET(first, &cores);
  }
  return cores;
}

cpu_set_t cores_near(const std::string& address) {
  std::string list;
  std::ifstream("/sys/bus/pci/devices/" + address + "/local_cpulist") >> list;
  return parse_core_list(list);
}

AffinityScope::AffinityScope(const cpu_set_t& cores) {
  cpu_set_t allowed{};
  cpu_set_t both{};
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  CPU_AND(&both, &allowed, &cores);
  if (CPU_COUNT(&both) == 0 || CPU_EQUAL(&both, &allowed)) return;
  if (sched_setaffinity(0, sizeof both, &both) == 0) previous_ = allowed;
}

AffinityScope::~AffinityScope() {
  if (previous_) sched_setaffinity(0, sizeof *previous_, &*previous_);
}

}  // namespace kvferry::detail
