// The ops that sort tokens by expert, in the parts that an op with another layout can build on.
#pragma once

#include "moe/readers.h"

namespace pf {

// A dispatch's own arguments, or else what an op is about to compute in their place.
struct DispatchInputs {
  Array x, ids, scale;
  int64_t num_experts;

  static DispatchInputs of(const Arguments& args) {
    return {args["x"], args["expert_ids"], args["x_scale"], args.integer("num_experts")};
  }
  static DispatchInputs of(const Call& call) {
    return {call["x"], call["expert_ids"], call.view("x_scale"), call.integer("num_experts")};
  }
};

// The optional tables, which follow the first five outputs in this order. Scales come last.
struct DispatchTables {
  bool row_experts = false, ends = false;
};

int64_t read_align(const Arguments& args);

// From `first_expert` and `align`, in the dropless layout.
Placement read_aligned_placement(const Call& call, const Array& ids, int64_t num_experts);

// [E, capacity, width], or [R, width].
Shape dispatched_shape(const Arguments& args, const DispatchInputs& inputs, int64_t width);

// The first five outputs: rows, slots, counts, offsets and the number dropped.
OutputSpecs describe_dispatch(const Arguments& args, const DispatchInputs& inputs);
DispatchParams read_sorted_dispatch(const Call& call, const DispatchInputs& inputs);
void point_dispatch_at(const std::vector<Array>& outputs, DispatchParams& params);

// All outputs. To point at them also reads `zero_padding` and `scale_layout`.
OutputSpecs describe_dispatch(const Arguments& args, const DispatchInputs& inputs,
                              DispatchTables tables);
void point_dispatch_at(const Call& call, const DispatchInputs& inputs, DispatchTables tables,
                       const std::vector<Array>& outputs, DispatchParams& params);

// The gradient is a combine without weights.
OutputSpecs infer_dispatch_gradient(const Arguments& args);
void run_dispatch_gradient(Call& call);

// The rows' slots, the blocks' experts, and the end. An op may describe the slots' rows after them.
OutputSpecs describe_sort(const Arguments& args, int64_t rows);
void launch_sort(Call& call, Placement placement);

}  // namespace pf
