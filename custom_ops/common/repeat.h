// Fills an array with copies of one value, which the host may not be able to read.
#pragma once

#include "common/views.h"

namespace pf {

struct RepeatParams {
  const void* from = nullptr;
  void* to = nullptr;
  int bytes = 0;  // of the value
  int64_t copies = 0;

  PF_HD int64_t count() const { return copies; }
  PF_HD void write(int64_t index) const {
    for (int i = 0; i < bytes; ++i)
      static_cast<char*>(to)[index * bytes + i] = static_cast<const char*>(from)[i];
  }
};

void run_gpu(const RepeatParams& params, Stream stream);
inline void run_cpu(const RepeatParams& params) { write_each_on_cpu(params); }

}  // namespace pf
