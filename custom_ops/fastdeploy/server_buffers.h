// What FastDeploy's server keeps for each request, as the rules that end a speculative output.
#pragma once

#include "sampling/core/emit.h"

namespace pf {

// `TokenBudget` says what each function means.
struct ServerBuffers {
  static constexpr uint64_t kSeedModulus = INT64_MAX - 1;

  const bool *stopped = nullptr, *blocked = nullptr;
  Integers prompt_left, reasoning, steps, max_steps;
  bool refuses_all = false;
  int64_t* seeds = nullptr;
  int64_t seed_step = 0;

  PF_HD bool admits(uint32_t request, uint32_t) const {
    return !stopped[request] && !blocked[request];
  }

  PF_HD bool ends_at(uint32_t request, uint32_t position) const {
    return refuses_all || prompt_left[request] != 0 || reasoning[request] == 1 ||
           forces_stop(request, position);
  }

  PF_HD bool forces_stop(uint32_t request, uint32_t position) const {
    return min<int64_t>(steps[request], INT64_MAX / 2) + position + 1 >= max_steps[request];
  }

  PF_HD void finish(uint32_t request) const {
    if (seeds) seeds[request] = (seeds[request] + static_cast<uint64_t>(seed_step)) % kSeedModulus;
  }
};

}  // namespace pf
