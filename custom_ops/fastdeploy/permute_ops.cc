// Our dispatch and sort, in the layouts of FastDeploy's masked DeepGEMM and Triton layers.
#include "binding/register.h"
#include "moe/dispatch_ops.h"
#include "quant/scale_specs.h"

namespace pf {
namespace {

// Only programs of versions 1 and 2 interleave: they swizzle scales whose bytes come as float32.
ScaleLayout layout_of_scales(const Arguments& args) {
  return args.flag("make_scale_interleaved") ? ScaleLayout::kSwizzled : ScaleLayout::kColumnMajor;
}

// Nothing is padded.
OutputSpec permuted_scales(const Arguments& args) {
  const Array& scale = args["x_scale"];
  const Shape shape = dispatched_shape(args, DispatchInputs::of(args), scale.shape[-1]);
  if (layout_of_scales(args) == ScaleLayout::kSwizzled) return {shape, scale.dtype};
  return scale_spec(shape, scale.dtype, ScaleLayout::kColumnMajor, 1);
}

OutputSpecs infer_permute(const Arguments& args) {
  OutputSpecs specs = describe_dispatch(args, DispatchInputs::of(args));
  specs[2].shape = specs[2].shape.followed_by(1);  // the counts are a column
  if (args["x_scale"]) specs.push_back(permuted_scales(args));
  return specs;
}

void run_permute(Call& call) {
  DispatchParams params = read_sorted_dispatch(call, DispatchInputs::of(call));
  const Array& scale = call.view("x_scale");
  const ScaleLayout layout = layout_of_scales(call);
  call.require(layout != ScaleLayout::kSwizzled ||
                   (call["x"].dtype == DType::kUint8 && scale.dtype == DType::kFloat &&
                    params.placement.capacity % kTileRows == 0),
               "interleaved scales need x as uint8, scale as float32 and max_token_num as a "
               "multiple of 128");

  const std::vector<Array> outputs = call.allocate_outputs();
  point_dispatch_at(outputs, params);
  if (scale) params.scales = route_scales(scale, permuted_scales(call), layout, outputs[5].data);
  launch_dispatch(call, params);
}

// Id -1 counts as an expert before the others, and there is room for more padding than can occur.
int64_t preprocessed_rows(const Arguments& args) {
  const int64_t experts = clamp<int64_t>(args.integer("num_experts"), 0, kMaxExperts),
                align = read_align(args);
  return if_known(args["expert_ids"].shape.numel(), [=](int64_t slots) {
    return slots <= experts ? slots * align : slots + (experts + 1) * (align - 1);
  });
}

OutputSpecs infer_preprocess(const Arguments& args) {
  return describe_sort(args, preprocessed_rows(args));
}

void run_preprocess(Call& call) {
  Array ids = call["expert_ids"];
  if (ids.shape.rank() != 2) ids.shape = {ids.shape.numel(), 1};
  Placement placement = read_aligned_placement(call, ids, call.integer("num_experts"));
  placement.first_expert = placement.of_rows.first_label = -1;
  ++placement.num_experts;
  placement.num_rows = row_count(call, preprocessed_rows(call));
  launch_sort(call, placement);
}

}  // namespace
}  // namespace pf

PD_BUILD_STATIC_OP(pf_prefill_permute_to_masked_gemm)
    .Inputs({"x", "expert_ids", pf::kOptionTensors})
    .Outputs({"rows", "slots", "counts", "offsets", "dropped", "rows_scale"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_permute)
    .SetInferShapeFn(pf::infer_permute)
    .SetInferDtypeFn(pf::infer_permute);

PD_BUILD_STATIC_GRAD_OP(pf_prefill_permute_to_masked_gemm)
    .Inputs({paddle::Grad("rows"), "slots", pf::kOptionTensors})
    .Outputs({paddle::Grad("x")})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_dispatch_gradient)
    .SetInferShapeFn(pf::infer_dispatch_gradient)
    .SetInferDtypeFn(pf::infer_dispatch_gradient);

PD_BUILD_STATIC_OP(pf_tritonmoe_preprocess)
    .Inputs({"expert_ids", pf::kOptionTensors})
    .Outputs({"sorted_choices", "block_experts", "num_rows"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_preprocess)
    .SetInferShapeFn(pf::infer_preprocess)
    .SetInferDtypeFn(pf::infer_preprocess);
