#include "activation/gating.h"

#include "common/zeros.h"

namespace pf {
namespace {

SoftCap read_cap(const Arguments& args, Name name) {
  if (!args.has(name)) return {};
  const float cap = args.real(name);
  args.require(cap >= kSmallestNormal, name, " must be positive, or None for no cap, got ", cap);
  return SoftCap::of(cap);
}

Rows read_live_rows(const Call& call, const Array& x, const Array& counts) {
  const Array& offsets = call["offsets"];
  call.require(offsets || x.shape.rank() != 2, x.name,
               " must have 3 axes, or else 2 with offsets, got shape ", x.shape);
  require_rank(call, x, offsets ? 2 : 3);
  const int64_t experts = offsets ? counts.shape[0] : x.shape[0];
  call.require(is_column(counts.shape) && counts.shape[0] == experts, counts.name,
               " must have shape [", experts, "] or [", experts, ", 1], got ", counts.shape);
  require_dtype(call, offsets, DType::kInt32);
  if (!(offsets.shape == Shape{experts})) require_shape(call, offsets, {experts + 1});
  return {.num_experts = experts,
          .capacity = x.shape[-2],
          .counts = integers(call, counts),
          .offsets = offsets.as<int32_t>(),
          .stride = offsets ? 0 : x.shape[-2]};
}

}  // namespace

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
  const Activation clamped = args.choice<Activation>(
      "limit_mode",
      {{"before", Activation::kSwigluClamped}, {"after", Activation::kSwigluClampedAfter}});
  if (gate.up_bias != 0) gate.activation = Activation::kSwigluClamped;
  if (gate.limit < kInfinity) gate.activation = clamped;

  gate.gate_cap = read_cap(args, "gate_cap");
  gate.up_cap = read_cap(args, "up_cap");
  if (gate.gate_cap.inverse > 0 || gate.up_cap.inverse > 0) {
    args.require(gate.limit == kInfinity, "pass either a limit, or gate_cap and up_cap");
    gate.activation = Activation::kSitu;
  }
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
  call.require(counts || !call["offsets"], "offsets need counts");
  if (counts) {
    params.rows = read_live_rows(call, x, counts);
    call.require(splits_last, "only the last axis can be split beside counts");
    (call["offsets"] ? params.rows.clears_first : params.rows.zero_padding) = zero_padding;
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

void clear_contiguous(Call& call, const Rows& rows, void* data, int64_t bytes) {
  if (rows.clears_first) call.launch(ZerosParams{data, bytes});
}

void clear_contiguous(Call& call, const Rows& rows, const Array& output) {
  clear_contiguous(call, rows, output.data, output.shape.numel() * size_of(output.dtype));
}

void* second_half(const GatedParams& params, void* x) {
  const int64_t skipped = params.interleaved ? 1 : params.width;
  return x ? static_cast<char*>(x) + skipped * size_of(params.dtype) : nullptr;
}

}  // namespace pf
