// Redundant experts: the choice of one of a logical expert's physical copies.
#pragma once

#include "common/views.h"

namespace pf {

struct ReplicaParams {
  NarrowIntegers expert_ids;
  int num_slots = 0, num_experts = 0;
  int num_physical = 0;  // without `counts`, any id that is not negative
  SmallDivisor top_k;
  IntegerOption offset;

  // [E, width]. A row ends at its length if that is given, and otherwise before a negative id.
  Integers table, lengths;
  int width = 0;

  int64_t* ids = nullptr;
  int32_t *counts = nullptr, *loads = nullptr;  // of physical and of logical experts
  bool adds_to_loads = false;

  // -1 for padding.
  PF_HD int expert_of(int slot) const {
    const int64_t id = expert_ids[slot];
    return 0 <= id && id < num_experts ? id : -1;
  }

  // Steps of the golden ratio spread the tokens evenly, at whatever spacing they come.
  PF_HD int64_t choose(int slot, int expert) const {
    const int64_t row = int64_t{expert} * width;
    int length = lengths ? clamp<int64_t>(lengths[expert], 0, width) : 0;
    while (!lengths && length < width && table[row + length] >= 0) ++length;
    if (length == 0) return -1;

    const uint32_t token = top_k.divide(slot).quotient + static_cast<uint32_t>(offset[0]);
    const uint32_t phase = token * 0x9e3779b9u + expert * 0x6a09e667u;
    const int64_t id = table[row + (uint64_t{phase} * length >> 32)];
    return id < 0 || (counts && id >= num_physical) ? -1 : id;
  }
};

void run_gpu(const ReplicaParams& params, Stream stream);
void run_cpu(const ReplicaParams& params);

}  // namespace pf
