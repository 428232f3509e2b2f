// One call of an op: its arguments, its outputs and scratch, and where it runs.
#pragma once

#include <functional>

#include "binding/arguments.h"

namespace pf {

class Call;

// Describes an op's fresh outputs, both for inference and for allocation. It may see unknown shapes
// and types.
using InferFunction = OutputSpecs (*)(const Arguments&);
using KernelFunction = void (*)(Call&);

// Rewrites the arguments of a released op for today's, and returns that op's name.
using Adapter = std::string_view (*)(Arguments&);

// What a PD_BUILD_STATIC_OP chain declares.
struct Op {
  std::string name;      // without "static_op_pf_"; a gradient's ends in "_grad"
  std::string function;  // starts every error message
  std::vector<std::string> inputs, outputs, attributes;  // in Paddle's notation
  KernelFunction run = nullptr;
  InferFunction infer = nullptr;
  Adapter adapt = nullptr;
  bool is_gradient = false, has_gradient = false;
  bool updates_input = false;  // its first output is then its first input
};

class Call : public Arguments {
 public:
  using CopyView = std::function<paddle::Tensor(std::string_view name)>;

  // Checks that the tensors share a place, runs the op there, and returns its fresh outputs.
  // Without `copy_view`, a tensor that the op cannot read as it lies is refused.
  static std::vector<paddle::Tensor> run(const Op& op, Arguments args,
                                         const CopyView& copy_view = nullptr);

  // A tensor that is contiguous; a matrix whose rows are; and a matrix with any strides.
  const Array& operator[](std::string_view name) const;
  const Array& rows(std::string_view name) const;
  const Array& view(std::string_view name) const;

  // A tensor that the op writes to, and so cannot copy.
  const Array& updated(std::string_view name) const;

  // A tensor of one value, as a tensor of `count` copies.
  Array repeated(std::string_view name, int64_t count) const;

  // Allocates what the op's `infer` describes.
  std::vector<Array> allocate_outputs();

  // Memory that stays valid for the kernels of this call.
  template <class T>
  T* scratch(int64_t count) {
    return static_cast<T*>(scratch_bytes(count * sizeof(T)));
  }

  // A copy of the values in such memory.
  template <class T>
  const T* upload(const std::vector<T>& values) {
    return static_cast<const T*>(upload_bytes(values.data(), values.size() * sizeof(T)));
  }

  // Calls an argument that is a Python method, as one more step among the launches.
  void call_back(std::string_view name) const;

  bool runs_kernels() const { return runs_kernels_; }
  bool is_capturing() const;

  // 64 bits from Paddle's generator for this place.
  uint64_t fresh_seed() const;

  template <class Params>
  void launch(const Params& params) {
    check_options();
    run_here(params);
  }

 private:
  struct Tensors;

  template <class Params>
  void run_here(const Params& params) const {
#ifdef PF_WITH_KERNELS
    if (runs_kernels_) return run_gpu(params, stream_);
#endif
    run_cpu(params);
  }

  Call(const Op& op, Arguments args, Tensors& tensors);
  void choose_place();
  void check_options() const;
  void rehearse() const;
  paddle::Tensor allocate(const OutputSpec& spec) const;
  void* scratch_bytes(int64_t bytes) const;
  const void* upload_bytes(const void* values, int64_t bytes) const;

  const Op& op_;
  Tensors& tensors_;
  bool runs_kernels_ = false, is_rehearsal_ = false;
  Stream stream_ = nullptr;
};

}  // namespace pf
