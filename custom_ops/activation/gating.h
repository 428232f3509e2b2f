// Reads the arguments that the gated ops share, for their forward, backward and quantising forms.
#pragma once

#include "activation/gated.h"
#include "binding/checks.h"

namespace pf {

// What an op computes, and from which arguments.
struct Gating {
  Gate gate;
  std::string_view x = "x", counts = "counts";
  int64_t axis = -1;
  bool has_up = true, interleaved = false;

  // Whether x holds both g and u. Otherwise u is the argument y, or there is none.
  bool splits_x(const Arguments& args) const { return has_up && !args["y"]; }

  Shape output_shape(const Arguments& args) const;
};

using GatingReader = Gating (*)(const Arguments&);

// From `beta`, `limit`, `limit_mode`, `gate_cap`, `up_cap`, `up_bias` and `interleaved`.
Gating read_swiglu(const Arguments& args);

// `limit` may be None, or any number from 0 up.
Gate read_gate(const Arguments& args, Activation activation, std::string_view beta);

// Checks the inputs, and describes them as rows of g and u.
GatedParams read_gated(const Call& call, const Gating& gating, Pass pass);

// For `zero_padding` in the contiguous layout, whose dead rows lie anywhere. Comes before the
// kernel.
void clear_contiguous(Call& call, const Rows& rows, void* data, int64_t bytes);
void clear_contiguous(Call& call, const Rows& rows, const Array& output);

// Where u starts, if x holds both g and u.
void* second_half(const GatedParams& params, void* x);

}  // namespace pf
