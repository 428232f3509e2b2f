#include "binding/meta_info.h"

#include "binding/paddle.h"
#include "binding/register.h"

using MetaInfos = std::vector<paddle::OpMetaInfo>;

// Paddle exports these, but ships no header for them.
namespace paddle::framework {

void RegisterOperatorWithMetaInfo(const MetaInfos& infos, void* library);

// Later releases of Paddle 3 return the new ops, which changes the symbol. Exactly one exists.
__attribute__((weak)) std::unordered_map<std::string, MetaInfos> RegisterOperatorWithMetaInfoMap(
    const OpMetaInfoMap& map, void* library);
__attribute__((weak)) void
RegisterOperatorWithMetaInfoMapReturningNothing(const OpMetaInfoMap& map, void* library) asm(
    "_ZN6paddle9framework31RegisterOperatorWithMetaInfoMapERKNS_13OpMetaInfoMapEPv");

}  // namespace paddle::framework

namespace pf {
namespace {

using Names = std::vector<std::string>;

paddle::OpMetaInfo describe(const Op& op, const std::string& name) {
  detail::Callbacks callbacks = detail::callbacks_of(op);
  paddle::OpMetaInfo info(name);
  info.Inputs(Names(op.inputs)).Outputs(Names(op.outputs)).Attrs(Names(op.attributes));
  if (op.updates_input) info.SetInplaceMap({{op.inputs[0], op.outputs[0]}});
  info.SetKernelFn(std::move(callbacks.run));
  info.SetInferShapeFn(std::move(callbacks.infer_shapes));
  return info.SetInferDtypeFn(std::move(callbacks.infer_dtypes));
}

// Without an op for the next derivative, Paddle would silently take that for 0, or 1 after an
// update in place. This one fails.
paddle::OpMetaInfo describe_refusal(const Op& op, const std::string& name) {
  Names inputs, outputs;
  for (const std::string& output : op.outputs) inputs.push_back(paddle::Grad(output));
  for (const std::string& input : op.inputs) {
    if (input != kOptionTensors) outputs.push_back(paddle::Grad(input));
  }
  paddle::OpMetaInfo info(name);
  if (!op.is_gradient) {
    inputs.resize(1);
    outputs.resize(1);
  }
  info.Inputs(Names(inputs)).Outputs(Names(outputs)).Attrs({kOptions});
  if (!op.is_gradient) info.SetInplaceMap({{inputs[0], outputs[0]}});
  return info.SetKernelFn(paddle::KernelFunc(detail::callbacks_of(op).refuse_next_derivative));
}

// The op, and then its derivatives.
MetaInfos describe_all(const Op& op, const std::string& name) {
  MetaInfos infos{describe(op, name)};
  const Op& last = op.has_gradient ? *registered_ops().at(op.name + "_grad") : op;
  if (op.has_gradient) infos.push_back(describe(last, name + "_grad"));
  if (!last.adapt && (last.is_gradient || last.updates_input))
    infos.push_back(describe_refusal(last, name + (op.has_gradient ? "_grad_grad" : "_grad")));
  return infos;
}

}  // namespace

void register_for_graphs() {
  using namespace paddle::framework;
  paddle::OpMetaInfoMap& map = paddle::OpMetaInfoMap::Instance();
  for (const auto& [_, op] : registered_ops()) {
    if (op->is_gradient) continue;
    const std::string name = "static_op_pf_" + op->name;

    // Paddle 2 copies all of the map into the eager table, and its graphs can do without it.
    if (PF_PADDLE_MAJOR < 3) {
      RegisterOperatorWithMetaInfo(describe_all(*op, name), nullptr);
    } else {
      map[name] = describe_all(*op, name);
    }
  }
  if (PF_PADDLE_MAJOR < 3) return;
  if (RegisterOperatorWithMetaInfoMap) {
    RegisterOperatorWithMetaInfoMap(map, nullptr);
  } else {
    RegisterOperatorWithMetaInfoMapReturningNothing(map, nullptr);
  }
}

std::string declare_for_autograd(const Op& op) {
  const std::string name = "eager_op_pf_" + op.name;
  paddle::OpMetaInfoMap::Instance()[name] = describe_all(op, name);
  return name;
}

}  // namespace pf
