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
  bool steps_by_golden_ratio = false;  // as the programs of version 2 do

  int64_t* ids = nullptr;
  int32_t *counts = nullptr, *loads = nullptr;  // of physical and of logical experts
  bool adds_to_loads = false;

  // -1 for padding.
  PF_HD int expert_of(int slot) const {
    const int64_t id = expert_ids[slot];
    return 0 <= id && id < num_experts ? id : -1;
  }

  PF_HD int64_t choose(int slot, int expert) const {
    const int64_t row = int64_t{expert} * width;
    int length = lengths ? clamp<int64_t>(lengths[expert], 0, width) : 0;
    while (!lengths && length < width && table[row + length] >= 0) ++length;
    if (length == 0) return -1;

    const uint32_t token = top_k.divide(slot).quotient + static_cast<uint32_t>(offset[0]);
    const int64_t id = table[row + copy_for(token, expert, length)];
    return id < 0 || (counts && id >= num_physical) ? -1 : id;
  }

  // Each run of `length` tokens takes every copy once, starting at one that a hash of the run
  // picks. So neighbours spread exactly, and tokens at any other spacing as fair dice would.
  PF_HD uint32_t copy_for(uint32_t token, uint32_t expert, uint32_t length) const {
    const auto scaled = [=](uint32_t phase) -> uint32_t { return uint64_t{phase} * length >> 32; };
    if (steps_by_golden_ratio) return scaled(token * 0x9e3779b9u + expert * 0x6a09e667u);

    // MurmurHash3's finaliser.
    const uint32_t run = token / length;
    uint32_t hash = run * 0x9e3779b9u + expert * 0x6a09e667u;
    hash = (hash ^ hash >> 16) * 0x85ebca6bu;
    hash = (hash ^ hash >> 13) * 0xc2b2ae35u;
    const uint32_t copy = scaled(hash ^ hash >> 16) + token - run * length;
    return copy < length ? copy : copy - length;
  }
};

void run_gpu(const ReplicaParams& params, Stream stream);
void run_cpu(const ReplicaParams& params);

}  // namespace pf
