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

// Without an op for the next derivative, Paddle would silently take that for 0, or 1 after an
// update in place. This registers one that fails.
void refuse_next_derivative(const Op& op, paddle::KernelFunc refuse);
[[noreturn]] void throw_for_next_derivative(const Op& op);

// Paddle's builder, for functions that take their arguments by name. Paddle passes a function no
// state, so each op has a type of its own.
template <class Tag>
class OpBuilder {
 public:
  using Names = std::vector<std::string>;

  OpBuilder(paddle::OpMetaInfoBuilder& builder, std::string_view name, bool is_gradient)
      : builder_(builder) {
    enlist(op(), name, is_gradient);
  }

  OpBuilder& Inputs(const Names& names) {
    builder_.Inputs(Names(op().inputs = names));
    return *this;
  }

  OpBuilder& Outputs(const Names& names) {
    builder_.Outputs(Names(op().outputs = names));
    return *this;
  }

  OpBuilder& Attrs(const Names& names) {
    builder_.Attrs(Names(op().attributes = names));
    return *this;
  }

  // Only the first input may be updated, and it is the first output.
  OpBuilder& SetInplaceMap(std::unordered_map<std::string, std::string> map) {
    op().updates_input = true;
    builder_.SetInplaceMap(std::move(map));
    return *this;
  }

  OpBuilder& SetKernelFn(KernelFunction run) {
    op().run = run;
    builder_.SetKernelFn([](auto* context) { run_for_paddle(op(), *context); });
    return *this;
  }

  OpBuilder& SetInferShapeFn(InferFunction infer) {
    op().infer = infer;
    builder_.SetInferShapeFn([](const auto& plain, const auto& lists, const auto& attributes) {
      return infer_shapes(op(), {plain, lists}, attributes);
    });
    return *this;
  }

  OpBuilder& SetInferDtypeFn(InferFunction infer) {
    op().infer = infer;
    builder_.SetInferDtypeFn([](const auto& plain, const auto& lists, const auto& attributes) {
      return infer_dtypes(op(), {plain, lists}, attributes);
    });
    return *this;
  }

  // A released op has the functions of the op that its adapter names.
  OpBuilder& AdaptWith(Adapter adapt) {
    op().adapt = adapt;
    SetKernelFn(nullptr);
    if (op().outputs.size() == op().updates_input) return *this;
    return SetInferShapeFn(nullptr).SetInferDtypeFn(nullptr);
  }

  // Ends the chain. A further builder for the same op moves what this one points to.
  operator const Op*() const {
    if (!op().adapt && (op().is_gradient || op().updates_input))
      refuse_next_derivative(op(), [](auto*) { throw_for_next_derivative(op()); });
    return &op();
  }

 private:
  static Op& op() {
    static Op declared;
    return declared;
  }

  paddle::OpMetaInfoBuilder& builder_;
};

}  // namespace detail
}  // namespace pf

// FastDeploy's spelling and prefix. Our names go on with "pf_", so that we can load beside it:
// Paddle aborts when a name is registered twice.
#define PD_BUILD_STATIC_OP(name)                               \
  PD_BUILD_OP(static_op_##name);                               \
  [[maybe_unused]] static const ::pf::Op* const built_##name = \
      ::pf::detail::OpBuilder<struct name##_>(__op_meta_info_static_op_##name##__, #name, false)

// A gradient must declare all the attributes of its op, since Paddle passes that many.
#define PD_BUILD_STATIC_GRAD_OP(name)                                                              \
  PD_BUILD_GRAD_OP(static_op_##name);                                                              \
  [[maybe_unused]] static const ::pf::Op* const built_##name##_grad =                              \
      ::pf::detail::OpBuilder<struct name##_grad>(__grad_op_meta_info_static_op_##name##__, #name, \
                                                  true)
