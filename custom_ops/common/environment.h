// Settings that the user gives through the environment.
#pragma once

#include <cstdlib>

namespace pf {

// An empty variable counts as unset.
inline int environment_number(const char* name, int if_unset = 0) {
  const char* text = std::getenv(name);
  return text && *text ? std::atoi(text) : if_unset;
}

}  // namespace pf
