// PD_BUILD_STATIC_OP, whose one declaration serves Paddle's registry and the direct entry.
#pragma once

#undef PADDLE_WITH_CUDA  // see paddle.h
#undef PADDLE_WITH_HIP
#include "paddle/phi/api/ext/op_meta_info.h"

#include "binding/call.h"

namespace pf {

// A saved program fixes an op's inputs and attributes. So all that an op can do without travels by
// name in these two, and a new option needs no new op.
constexpr char kOptionTensors[] = "option_tensors@VECTOR@OPTIONAL";
constexpr char kOptions[] = "options: std::string";

// By `Op::name`.
std::unordered_map<std::string_view, Op*>& registered_ops();

// One of today's ops, or null. The name lacks the "_v2" of an op whose own a released op has taken.
const Op* find_op(std::string_view name);

// Rewrites the options that version 2 saved, and returns the op that now takes them. See released/.
const Op& restate_options(const Op& op, Arguments& args);

namespace detail {

using Dims = std::vector<int64_t>;
using Attributes = std::vector<paddle::any>;

template <class T>
struct PerInput {
  const std::vector<T>& plain;
  const std::vector<std::vector<T>>& lists;
};

void enlist(Op& op, std::string_view name, bool is_gradient);
void run_for_paddle(const Op& op, paddle::CustomOpKernelContext& context);
std::vector<Dims> infer_shapes(const Op& op, PerInput<Dims> shapes, const Attributes& attributes);
std::vector<paddle::DataType> infer_dtypes(const Op& op, PerInput<paddle::DataType> dtypes,
                                           const Attributes& attributes);
[[noreturn]] void throw_for_next_derivative(const Op& op);

// An op's functions, as Paddle calls them.
struct Callbacks {
  paddle::KernelFunc run = nullptr, refuse_next_derivative = nullptr;
  paddle::InferShapeFunc infer_shapes = nullptr;
  paddle::InferDtypeFunc infer_dtypes = nullptr;
};

Callbacks& callbacks_of(const Op& op);

// Like Paddle's builder, for functions that take their arguments by name. Paddle passes a function
// no state, so each op has a type of its own. meta_info.h says when Paddle learns of it.
template <class Tag>
class OpBuilder {
 public:
  using Names = std::vector<std::string>;

  OpBuilder(std::string_view name, bool is_gradient) { enlist(op(), name, is_gradient); }

  OpBuilder& Inputs(const Names& names) {
    op().inputs = names;
    return *this;
  }

  OpBuilder& Outputs(const Names& names) {
    op().outputs = names;
    return *this;
  }

  OpBuilder& Attrs(const Names& names) {
    op().attributes = names;
    return *this;
  }

  // Only the first input may be updated, and it is the first output.
  OpBuilder& SetInplaceMap(const std::unordered_map<std::string, std::string>& map) {
    op().updates_input = map.at(op().inputs[0]) == op().outputs[0];
    return *this;
  }

  OpBuilder& SetKernelFn(KernelFunction run) {
    op().run = run;
    callbacks_of(op()).run = [](auto* context) { run_for_paddle(op(), *context); };
    callbacks_of(op()).refuse_next_derivative = [](auto*) { throw_for_next_derivative(op()); };
    return *this;
  }

  OpBuilder& SetInferShapeFn(InferFunction infer) {
    op().infer = infer;
    callbacks_of(op()).infer_shapes = [](const auto& plain, const auto& lists, const auto& attrs) {
      return infer_shapes(op(), {plain, lists}, attrs);
    };
    return *this;
  }

  OpBuilder& SetInferDtypeFn(InferFunction infer) {
    op().infer = infer;
    callbacks_of(op()).infer_dtypes = [](const auto& plain, const auto& lists, const auto& attrs) {
      return infer_dtypes(op(), {plain, lists}, attrs);
    };
    return *this;
  }

  // A released op has the functions of the op that its adapter names.
  OpBuilder& AdaptWith(Adapter adapt) {
    op().adapt = adapt;
    SetKernelFn(nullptr);
    if (op().outputs.size() == op().updates_input) return *this;
    return SetInferShapeFn(nullptr).SetInferDtypeFn(nullptr);
  }

 private:
  static Op& op() {
    static Op declared;
    return declared;
  }
};

}  // namespace detail
}  // namespace pf

// FastDeploy's spelling and prefix. Our names go on with "pf_", so that we can load beside it:
// Paddle aborts when a name is registered twice.
#define PD_BUILD_STATIC_OP(name)                    \
  [[maybe_unused]] static const auto built_##name = \
      ::pf::detail::OpBuilder<struct name##_>(#name, false)

// A gradient must declare all the attributes of its op, since Paddle passes that many.
#define PD_BUILD_STATIC_GRAD_OP(name)                      \
  [[maybe_unused]] static const auto built_##name##_grad = \
      ::pf::detail::OpBuilder<struct name##_grad>(#name, true)
