#include "binding/meta_info.h"

#include <deque>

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

// Paddle must make, copy and destroy each OpMetaInfo: its size depends on how Paddle was built. The
// builder puts the op `name`, or else its derivative of that order, into Paddle's map.
void describe(const Op& op, std::string name, size_t order) {
  const detail::Callbacks callbacks = detail::callbacks_of(op);
  paddle::OpMetaInfoBuilder builder(std::move(name), order);
  builder.Inputs(Names(op.inputs)).Outputs(Names(op.outputs)).Attrs(Names(op.attributes));
  if (op.updates_input) builder.SetInplaceMap({{op.inputs[0], op.outputs[0]}});
  builder.SetKernelFn(callbacks.run);
  if (callbacks.infer_shapes) builder.SetInferShapeFn(callbacks.infer_shapes);
  if (callbacks.infer_dtypes) builder.SetInferDtypeFn(callbacks.infer_dtypes);
}

// Without an op for the next derivative, Paddle would silently take that for 0, or 1 after an
// update in place. This one fails.
void describe_refusal(const Op& op, std::string name) {
  Names inputs, outputs;
  for (const std::string& output : op.outputs) inputs.push_back(paddle::Grad(output));
  for (const std::string& input : op.inputs) {
    if (input != kOptionTensors) outputs.push_back(paddle::Grad(input));
  }
  if (!op.is_gradient) {
    inputs.resize(1);
    outputs.resize(1);
  }
  paddle::OpMetaInfoBuilder builder(std::move(name), op.is_gradient ? 2 : 1);
  builder.Inputs(Names(inputs)).Outputs(Names(outputs)).Attrs({kOptions});
  if (!op.is_gradient) builder.SetInplaceMap({{inputs[0], outputs[0]}});
  builder.SetKernelFn(detail::callbacks_of(op).refuse_next_derivative);
}

void describe_with_derivatives(const Op& op, const std::string& name) {
  describe(op, name, 0);
  const Op& last = op.has_gradient ? *registered_ops().at(op.name + "_grad") : op;
  if (op.has_gradient) describe(last, name, 1);
  if (!last.adapt && (last.is_gradient || last.updates_input)) describe_refusal(last, name);
}

const MetaInfos& take_from_map(const std::string& name) {
  paddle::OpMetaInfoMap& map = paddle::OpMetaInfoMap::Instance();
  static auto* const never_destroyed = new std::deque<MetaInfos>;
  never_destroyed->push_back(std::move(map[name]));
  const_cast<std::unordered_map<std::string, MetaInfos>&>(map.GetMap()).erase(name);
  return never_destroyed->back();
}

}  // namespace

void register_for_graphs() {
  using namespace paddle::framework;
  paddle::OpMetaInfoMap& map = paddle::OpMetaInfoMap::Instance();
  for (const auto& [_, op] : registered_ops()) {
    if (op->is_gradient) continue;
    const std::string name = "static_op_pf_" + op->name;
    describe_with_derivatives(*op, name);

    // Paddle 2 copies all of the map into the eager table, and its graphs can do without it.
    if (PF_PADDLE_MAJOR < 3) RegisterOperatorWithMetaInfo(take_from_map(name), nullptr);
  }
  if (PF_PADDLE_MAJOR < 3) return;
  if (RegisterOperatorWithMetaInfoMap) {
    static auto* const never_destroyed = new auto(RegisterOperatorWithMetaInfoMap(map, nullptr));
    static_cast<void>(never_destroyed);
  } else {
    RegisterOperatorWithMetaInfoMapReturningNothing(map, nullptr);
  }
}

std::string declare_for_autograd(const Op& op) {
  const std::string name = "eager_op_pf_" + op.name;

  // At each load, Paddle 2 warns of every op in the map that it already has.
  static std::string previous;
  if (PF_PADDLE_MAJOR < 3 && !previous.empty()) take_from_map(previous);
  previous = name;

  if (!paddle::OpMetaInfoMap::Instance().GetMap().count(name)) describe_with_derivatives(op, name);
  return name;
}

}  // namespace pf
