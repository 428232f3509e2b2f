// The ops of redundant experts.
#include "binding/register.h"
#include "moe/readers.h"
#include "moe/replicas.h"

namespace pf {
namespace {

ReplicaParams read_replicas(const Call& call) {
  const Array &ids = call["expert_ids"], &table = call["replicas"];
  const Placement choices = read_placement(call, ids, 1);
  call.require(
      table.shape.rank() == 1 || (table.shape.rank() == 2 && table.shape[1] <= kMaxExperts),
      "replicas must have shape [E] or [E, W] with W <= ", kMaxExperts, ", got ", table.shape);
  return {.expert_ids = choices.expert_ids,
          .num_slots = choices.num_slots(),
          .num_experts = expert_count(call, "the length of replicas", table.shape[0]),
          .top_k = SmallDivisor(ids.shape[1]),
          .table = integers(call, table),
          .width = static_cast<int>(table.shape.rank() == 1 ? 1 : table.shape[1])};
}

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

// FastDeploy keeps a running sum of the loads, and each expert's number of copies in a table.
OutputSpecs infer_counted(const Arguments& args) {
  return {{args["expert_ids"].shape, DType::kInt64}};
}

void run_counted(Call& call) {
  ReplicaParams params = read_replicas(call);
  const Array &loads = call["loads"], &lengths = call["lengths"];
  require_dtype(call, loads, DType::kInt32);
  for (const Array* table : {&loads, &lengths}) {
    if (!(table->shape == Shape{params.num_experts, 1}))
      require_shape(call, *table, {params.num_experts});
  }
  params.lengths = integers(call, lengths);
  params.loads = loads.as<int32_t>();
  params.adds_to_loads = true;
  params.ids = call.allocate_outputs()[0].as<int64_t>();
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

PD_BUILD_STATIC_OP(pf_choose_and_count_replicas)
    .Inputs({"loads", "expert_ids", "replicas", "lengths", pf::kOptionTensors})
    .Outputs({"loads_out", "ids"})
    .Attrs({pf::kOptions})
    .SetInplaceMap({{"loads", "loads_out"}})
    .SetKernelFn(pf::run_counted)
    .SetInferShapeFn(pf::infer_counted)
    .SetInferDtypeFn(pf::infer_counted);
