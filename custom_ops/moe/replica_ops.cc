// The op of redundant experts.
#include "binding/register.h"
#include "moe/readers.h"

namespace pf {
namespace {

OutputSpecs infer_replicas(const Arguments& args) {
  return {{args["expert_ids"].shape, DType::kInt64},
          {{clamp<int64_t>(args.integer("num_physical"), 0, kMaxExperts)}, DType::kInt32},
          {{args["replicas"].shape[0]}, DType::kInt32}};
}

void run_replicas(Call& call) {
  ReplicaParams params = read_replicas(call);
  params.num_physical = expert_count(call, "num_physical", call.integer("num_physical"));
  if (call.is_tensor("offset")) {
    const Array& offset = call["offset"];
    call.require(offset.shape.numel() == 1, "offset must hold one value, got shape ", offset.shape);
    params.offset.rows = integers(call, offset);
  } else {
    params.offset.scalar = call.wrapped("offset");
  }
  const std::vector<Array> outputs = call.allocate_outputs();
  params.ids = outputs[0].as<int64_t>();
  params.counts = outputs[1].as<int32_t>();
  params.loads = outputs[2].as<int32_t>();
  call.launch(params);
}

}  // namespace
}  // namespace pf

PD_BUILD_STATIC_OP(pf_choose_replicas)
    .Inputs({"expert_ids", "replicas", pf::kOptionTensors})
    .Outputs({"ids", "counts", "loads"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_replicas)
    .SetInferShapeFn(pf::infer_replicas)
    .SetInferDtypeFn(pf::infer_replicas);
