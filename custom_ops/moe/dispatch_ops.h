// The ops that sort tokens by expert, in the parts that an op with another layout can build on.
#pragma once

#include "moe/readers.h"

namespace pf {

int64_t read_align(const Arguments& args);

// From `num_experts`, `first_expert` and `align`, in the dropless layout.
Placement read_aligned_placement(const Call& call, const Array& ids);

// [E, capacity, width], or [R, width].
Shape dispatched_shape(const Arguments& args, int64_t width);

// The first five outputs: rows, slots, counts, offsets and the number dropped.
OutputSpecs describe_dispatch(const Arguments& args);
DispatchParams read_sorted_dispatch(const Call& call);
void point_dispatch_at(const std::vector<Array>& outputs, DispatchParams& params);

// The gradient is a combine without weights.
OutputSpecs infer_dispatch_gradient(const Arguments& args);
void run_dispatch_gradient(Call& call);

// The rows' slots, the blocks' experts, and the end.
OutputSpecs describe_sort(const Arguments& args, int64_t rows);
void launch_sort(Call& call, Placement placement);

}  // namespace pf
