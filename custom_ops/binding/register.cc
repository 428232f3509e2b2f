#include "binding/register.h"

#include "binding/paddle.h"

namespace pf {

std::unordered_map<std::string, const Op*>& registered_ops() {
  static std::unordered_map<std::string, const Op*> ops;
  return ops;
}

namespace detail {
namespace {

std::vector<Attribute> convert(const Attributes& attributes) {
  std::vector<Attribute> converted;
  for (const paddle::any& any : attributes) {
    if (const auto* flag = paddle::any_cast<bool>(&any)) {
      converted.emplace_back(*flag);
    } else if (const auto* integer = paddle::any_cast<int64_t>(&any)) {
      converted.emplace_back(*integer);
    } else if (const auto* real = paddle::any_cast<float>(&any)) {
      converted.emplace_back(*real);
    } else if (const auto* text = paddle::any_cast<std::string>(&any)) {
      converted.emplace_back(*text);
    } else {
      // Paddle forgets the element type of an empty list when it builds a gradient.
      const auto* dims = paddle::any_cast<Dims>(&any);
      converted.emplace_back(dims ? *dims : Dims{});
    }
  }
  return converted;
}

}  // namespace

void declare(paddle::OpMetaInfoBuilder& builder, const Op& op) {
  using Names = std::vector<std::string>;
  builder.Inputs(Names(op.inputs)).Outputs(Names(op.outputs)).Attrs(Names(op.attributes));
  if (op.updated_input) builder.SetInplaceMap({{op.updated_input, op.outputs[0]}});
}

void run_for_paddle(const Op& op, paddle::CustomOpKernelContext& context) {
  const auto outputs = with_paddle_errors(
      op, [&] { return Call::run(op, *context.AllMutableInput(), convert(context.Attrs())); });
  for (size_t i = 0; i < outputs.size(); ++i) {
    paddle::AssignTensorImpl(outputs[i], context.AllMutablePlainOutput()->at(i));
  }
}

std::vector<Dims> infer_shapes(const Op& op, const std::vector<Dims>& shapes,
                               const Attributes& attributes) {
  Arguments arguments(op, convert(attributes));
  for (const Dims& dims : shapes) {
    arguments.add_input({"", !dims.empty(), {dims.data(), dims.data() + dims.size()}});
  }
  std::vector<Dims> inferred;
  for (const OutputSpec& spec : op.infer(arguments)) {
    Dims& dims = inferred.emplace_back();
    for (int64_t size : spec.shape) dims.push_back(max(size, Shape::kUnknown));
  }
  return inferred;
}

std::vector<paddle::DataType> infer_dtypes(const Op& op,
                                           const std::vector<paddle::DataType>& dtypes,
                                           const Attributes& attributes) {
  Arguments arguments(op, convert(attributes));
  for (paddle::DataType dtype : dtypes) {
    arguments.add_input({"", dtype != paddle::DataType::UNDEFINED, {}, from_paddle(dtype)});
  }
  std::vector<paddle::DataType> inferred;
  for (const OutputSpec& spec : op.infer(arguments)) inferred.push_back(to_paddle(spec.dtype));
  return inferred;
}

}  // namespace detail
}  // namespace pf
