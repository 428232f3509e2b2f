// Runs and infers our ops for Paddle's executors, which pass arguments by position.
#include "binding/register.h"

#include <algorithm>
#include <deque>

#include "binding/paddle.h"

namespace pf {

std::unordered_map<std::string_view, Op*>& registered_ops() {
  static std::unordered_map<std::string_view, Op*> ops;
  return ops;
}

const Op* find_op(std::string_view name) {
  static const auto by_name = [] {
    std::unordered_map<std::string_view, const Op*> ops;
    static std::deque<std::string> names;
    for (const auto& [_, op] : registered_ops()) {
      std::string& plain = names.emplace_back(op->name);
      if (const size_t at = plain.find("_v2"); at != plain.npos) plain.erase(at, 3);
      if (!op->adapt) ops[plain] = op;
    }
    return ops;
  }();
  const auto found = by_name.find(name);
  return found == by_name.end() ? nullptr : found->second;
}

namespace detail {
namespace {

std::string_view without(std::string_view text, std::string_view suffix) {
  const size_t kept = text.size() - min(suffix.size(), text.size());
  return text.substr(kept) == suffix ? text.substr(0, kept) : text;
}

// In eager mode, an output that the loss does not use has no gradient. Graphs cannot declare that.
bool is_one_of_several_gradients(const Op& op, std::string_view name) {
  const auto is_gradient = [](std::string_view input) { return without(input, "@GRAD") != input; };
  return is_gradient(name) && std::count_if(op.inputs.begin(), op.inputs.end(), is_gradient) > 1;
}

Value to_value(const paddle::any& attribute) {
  if (const auto* flag = paddle::any_cast<bool>(&attribute)) return Flag{*flag};
  if (const auto* integer = paddle::any_cast<int64_t>(&attribute)) return *integer;
  if (const auto* real = paddle::any_cast<float>(&attribute)) return double{*real};
  if (const auto* text = paddle::any_cast<std::string>(&attribute)) return std::string_view(*text);

  // Paddle forgets the element type of an empty list when it builds a gradient.
  const auto* dims = paddle::any_cast<Dims>(&attribute);
  return dims ? *dims : Dims();
}

// Completes `args`, which holds the declared inputs. Returns the op that takes them.
const Op& add_attributes(const Op& op, const Attributes& attributes,
                         const std::vector<Array>& option_tensors, Arguments& args) {
  if (!op.adapt) {
    read_options(std::get<std::string_view>(to_value(attributes.at(0))), option_tensors, args);
    return args.version() == 2 ? restate_options(op, args) : op;
  }
  args.set_version(1);

  // In a released op, `name_scalar` stands in for an absent input `name`.
  for (size_t i = 0; i < attributes.size(); ++i) {
    const std::string_view declared = op.attributes.at(i);
    const std::string_view name = without(declared.substr(0, declared.find(':')), "_scalar");
    if (!args.has(name)) args.set(name, to_value(attributes[i]));
  }
  const std::string current(op.adapt(args));
  for (Argument& argument : args.all()) argument.was_read = true;
  return *find_op(op.is_gradient ? current + "_grad" : current);
}

// One spec for each fresh output. Paddle aborts if inference throws, so a bad call gets any specs,
// and is refused when it runs.
template <class T, class ToArray>
OutputSpecs infer(const Op& op, PerInput<T> known, const Attributes& attributes, ToArray to_array) {
  OutputSpecs specs;
  try {
    Arguments args(op.function);
    for (size_t i = 0; i < known.plain.size(); ++i) {
      const std::string_view name = without(op.inputs.at(i), paddle::kOptionalSuffix);
      const Array input = to_array(known.plain[i]);
      if (name == op.inputs[i] || input.shape.rank() || input.dtype != DType::kOther)
        args.add(name, input);
    }
    std::vector<Array> option_tensors;
    for (const std::vector<T>& list : known.lists) {
      for (const T& each : list) option_tensors.push_back(to_array(each));
    }
    specs = add_attributes(op, attributes, option_tensors, args).infer(args);
  } catch (const std::exception&) {
  }
  specs.resize(op.outputs.size() - op.updates_input, {{0}, DType::kFloat});
  return specs;
}

}  // namespace

void enlist(Op& op, std::string_view name, bool is_gradient) {
  name.remove_prefix(std::string_view("pf_").size());
  op.name = std::string(name) + (is_gradient ? "_grad" : "");
  op.function = without(without(without(name, "_v2"), "_pair"), "_with_reports");
  op.is_gradient = is_gradient;
  registered_ops()[op.name] = &op;
  if (is_gradient) registered_ops().at(name)->has_gradient = true;
}

Callbacks& callbacks_of(const Op& op) {
  static std::unordered_map<const Op*, Callbacks> callbacks;
  return callbacks[&op];
}

void run_for_paddle(const Op& op, paddle::CustomOpKernelContext& context) {
  std::vector<paddle::Tensor> outputs = with_paddle_errors(op, [&] {
    Arguments args(op.function);
    std::vector<Array> option_tensors;
    for (size_t i = 0; i < op.inputs.size(); ++i) {
      const std::string_view name = without(op.inputs[i], paddle::kOptionalSuffix);
      const auto [first, last] = context.InputRangeAt(i);
      for (size_t at = first; at < last; ++at) {
        if (!context.InputAt(at).defined()) continue;
        const Array array = to_array(args, name, context.InputAt(at));
        if (op.inputs[i] == kOptionTensors) {
          option_tensors.push_back(array);
        } else {
          args.add(name, array);
        }
      }
      if (name != op.inputs[i] || args.has(name) || is_one_of_several_gradients(op, name)) continue;
      args.require(!op.is_gradient,
                   "an earlier backward pass freed what the gradient needs; give that one "
                   "retain_graph=True");
      args.refuse<TypeError>(name, " must be a paddle.Tensor");
    }
    const Op& current = add_attributes(op, context.Attrs(), option_tensors, args);
    return Call::run(current, std::move(args));
  });

  // Paddle wants every declared output, and Paddle 2 wants storage under each.
  const std::vector<paddle::Tensor*>& declared = *context.AllMutablePlainOutput();
  while (outputs.size() < declared.size()) {
    outputs.push_back(
        paddle::experimental::empty({1}, paddle::DataType::FLOAT32, outputs[0].place()));
    dense(outputs.back()).Resize({0});
  }
  for (size_t i = 0; i < declared.size(); ++i) paddle::AssignTensorImpl(outputs[i], declared[i]);
}

std::vector<Dims> infer_shapes(const Op& op, PerInput<Dims> shapes, const Attributes& attributes) {
  const auto to_array = [](const Dims& dims) {
    return Array{.present = true, .shape = {dims.data(), dims.data() + dims.size()}};
  };
  std::vector<Dims> inferred;
  for (const OutputSpec& spec : infer(op, shapes, attributes, to_array)) {
    Dims& dims = inferred.emplace_back();
    for (int64_t size : spec.shape) dims.push_back(max(size, Shape::kUnknown));
  }
  return inferred;
}

std::vector<paddle::DataType> infer_dtypes(const Op& op, PerInput<paddle::DataType> dtypes,
                                           const Attributes& attributes) {
  const auto to_array = [](paddle::DataType dtype) {
    return Array{.present = true, .dtype = from_paddle(dtype)};
  };
  std::vector<paddle::DataType> inferred;
  for (const OutputSpec& spec : infer(op, dtypes, attributes, to_array))
    inferred.push_back(to_paddle(spec.dtype));
  return inferred;
}

void throw_for_next_derivative(const Op& op) {
  PADDLE_THROW(common::errors::Unimplemented(
      "%s: %s", op.function,
      op.is_gradient ? "there is no second derivative" : "an update in place has no gradient"));
}

}  // namespace detail
}  // namespace pf
