// The share of the processors that a container gives this process.
#pragma once

#include <string>

namespace pf::cpu {

// The tightest CPU quota of this process's cgroups and their parents, rounded up to whole cores,
// or INT_MAX if there is none. `root` is the folder that holds proc/ and sys/.
int cores_in_quota(const std::string& root = "");

}  // namespace pf::cpu
