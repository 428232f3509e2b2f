#include "activation/gating.h"

namespace pf {

Shape Gating::output_shape(const Arguments& args) const {
  const Shape& shape = args[x].shape;
  if (!splits_x(args)) return shape;
  return shape.with(axis, if_known(shape[axis], [](int64_t size) { return size / 2; }));
}

Gate read_gate(const Arguments& args, Activation activation, std::string_view beta) {
  Gate gate{.activation = activation,
            .beta = args.real(beta, 1),
            .limit = args.has("limit") ? args.real("limit") : kInfinity};
  args.require(isfinite(gate.beta), beta, " must be finite, got ", gate.beta);
  args.require(gate.limit >= 0, "limit must be 0 or more, got ", gate.limit);
  if (gate.limit == kLargestFloat) gate.limit = kInfinity;
  return gate;
}

Gating read_swiglu(const Arguments& args) {
  Gate gate = read_gate(args, Activation::kSwiglu, "beta");
  gate.up_bias = args.real("up_bias");
  args.require(isfinite(gate.up_bias), "up_bias must be finite, got ", gate.up_bias);

  // Some models' configs say 0 for no limit.
  args.require_since(2, gate.limit > 0,
                     "a limit of 0 would make every result 0; pass None for no limit");
  if (gate.limit < kInfinity || gate.up_bias != 0) gate.activation = Activation::kSwigluClamped;
  return {.gate = gate, .interleaved = args.flag("interleaved")};
}

// What follows the split axis joins the row, so any axis is a pair of contiguous halves.
GatedParams read_gated(const Call& call, const Gating& gating, Pass pass) {
  const Array &x = call[gating.x], &y = call["y"], &counts = call[gating.counts];
  const bool splits = gating.splits_x(call), quantizes = pass == Pass::kQuantize;
  const bool zero_padding = call.flag("zero_padding") || pass == Pass::kBackward;
  require_float(call, x);
  require_dtype(call, y, x.dtype);
  require_shape(call, y, x.shape);
  call.require(x.shape.has_axis(gating.axis) || !(splits || quantizes), x.name, " has no axis ",
               gating.axis, ", got shape ", x.shape);

  const int split = max(x.shape.index_of(splits ? gating.axis : -1), 0);
  const bool splits_last = split == x.shape.rank() - 1;
  call.require(!splits || x.shape[split] % 2 == 0, "axis ", split, " of ", x.name,
               " must have even length, got shape ", x.shape);
  call.require(!gating.interleaved || splits, "interleaved needs one input, and no y");

  const int64_t row_size = x.shape.slice(split, x.shape.rank()).numel();
  GatedParams params{.pass = pass,
                     .dtype = x.dtype,
                     .gate = gating.gate,
                     .rows = {.capacity = x.shape.slice(0, split).numel()},
                     .width = splits ? row_size / 2 : row_size,
                     .g = x.data,
                     .row_stride = row_size,
                     .interleaved = gating.interleaved};
  if (counts) {
    require_rank(call, x, 3);
    call.require(splits_last, "only the last axis can be split beside counts");
    call.require(is_column(counts.shape) && counts.shape[0] == x.shape[0], counts.name,
                 " must have shape [", x.shape[0], "] or [", x.shape[0], ", 1], got ",
                 counts.shape);
    params.rows = {.num_experts = x.shape[0],
                   .capacity = x.shape[1],
                   .counts = integers(call, counts),
                   .zero_padding = zero_padding};
  } else if (!quantizes && (!splits || params.interleaved || params.width == 1)) {
    // Row boundaries mean nothing here, and one long row takes vector loads at any width.
    params.interleaved = splits;
    params.width *= params.rows.capacity;
    params.row_stride *= params.rows.capacity;
    params.rows.capacity = 1;
  }
  params.u = splits ? second_half(params, x.data) : y.data;
  return params;
}

void* second_half(const GatedParams& params, void* x) {
  const int64_t skipped = params.interleaved ? 1 : params.width;
  return x ? static_cast<char*>(x) + skipped * size_of(params.dtype) : nullptr;
}

}  // namespace pf
