#include "common/cpu_quota.h"

#include <algorithm>
#include <climits>
#include <cstdint>
#include <fstream>

namespace pf::cpu {
namespace {

// No quota is written as "max" in cgroup v2, which reads as 0, and as -1 in v1.
int cores_of_group(const std::string& folder) {
  int64_t quota = 0, period = 0;
  std::ifstream(folder + "/cpu.max") >> quota >> period;
  std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
  std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  if (quota <= 0 || period <= 0) return INT_MAX;
  return std::min<int64_t>((quota + period - 1) / period, INT_MAX);
}

// A container may have its own group at the mount point, and lack the folders of `group`.
int cores_of_group_and_parents(const std::string& mount, std::string group) {
  int cores = cores_of_group(mount);
  for (size_t slash; (slash = group.rfind('/')) != std::string::npos; group.erase(slash)) {
    cores = std::min(cores, cores_of_group(mount + group));
  }
  return cores;
}

}  // namespace

int cores_in_quota(const std::string& root) {
  std::ifstream memberships(root + "/proc/self/cgroup");
  std::string id, controllers, group;
  int cores = INT_MAX;
  while (std::getline(memberships, id, ':') && std::getline(memberships, controllers, ':') &&
         std::getline(memberships, group)) {
    const bool is_v2 = controllers.empty();
    if (!is_v2 && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    const std::string mount = root + (is_v2 ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu");
    cores = std::min(cores, cores_of_group_and_parents(mount, group));
  }
  return cores;
}

}  // namespace pf::cpu
