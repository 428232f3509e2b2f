// Rooms that the host knows travel as a kernel's parameters. A copy would make the host wait, and
// could not be captured in a graph.
#pragma once

#include "common/views.h"

namespace pf {

struct RoomsFromHost {
  static constexpr int kMost = 256;

  int32_t* to = nullptr;
  int count = 0;
  int32_t values[kMost];

  PF_HD void write(int64_t index) const { to[index] = values[index]; }
};

void run_gpu(const RoomsFromHost& rooms, Stream stream);
void run_cpu(const RoomsFromHost& rooms);

}  // namespace pf
