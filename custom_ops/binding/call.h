// One call of an op: its arguments by name, its outputs and scratch, and where it runs.
#pragma once

#include <memory>
#include <sstream>
#include <string_view>
#include <variant>
#include <vector>

#include "binding/array.h"

namespace paddle {
class Tensor;
}

namespace pf {

class Arguments;
class Call;

using OutputSpecs = std::vector<OutputSpec>;
using Attribute = std::variant<bool, int64_t, float, std::string, std::vector<int64_t>>;

// An op in Paddle's notation. The names, their order and their types are part of saved programs.
struct Op {
  const char* name;  // starts every error message
  std::vector<std::string> inputs, attributes, outputs;

  // Describes the fresh outputs, both for shape inference and for allocation. It must not throw,
  // and may see unknown shapes or types.
  OutputSpecs (*infer)(const Arguments&);
  void (*run)(Call&);

  const char* updated_input = nullptr;  // if set, the first output is this input
};

struct ValueError : std::runtime_error {
  using runtime_error::runtime_error;
};

struct TypeError : std::runtime_error {
  using runtime_error::runtime_error;
};

struct MemoryError : std::runtime_error {
  using runtime_error::runtime_error;
};

class Arguments {
 public:
  Arguments(const Op& op, std::vector<Attribute> attributes);

  // An input that the op does not declare reads as absent, so that related ops can share code.
  const Array& operator[](std::string_view name) const;

  bool flag(std::string_view name) const { return std::get<bool>(attribute(name)); }
  int64_t integer(std::string_view name) const { return std::get<int64_t>(attribute(name)); }
  float real(std::string_view name) const { return std::get<float>(attribute(name)); }
  const std::string& text(std::string_view name) const {
    return std::get<std::string>(attribute(name));
  }
  Shape dims(std::string_view name) const;

  // The attribute `name_scalar`, which stands in when the input `name` is absent; or null.
  const Attribute* scalar_form(std::string_view name) const;

  void add_input(Array array);

 protected:
  const Op& op_;

 private:
  const Attribute& attribute(std::string_view name) const;

  std::vector<Array> inputs_;
  std::vector<Attribute> attributes_;
};

class Call : public Arguments {
 public:
  // Checks that the inputs share a place, runs the op there, and returns its fresh outputs.
  // Throws one of the three errors above, or std::runtime_error.
  static std::vector<paddle::Tensor> run(const Op& op, const std::vector<paddle::Tensor>& inputs,
                                         std::vector<Attribute> attributes);

  // For an op that serves several public functions.
  void report_as(const char* name) { name_ = name; }

  template <class Error = ValueError, class... Parts>
  void require(bool condition, const Parts&... message) const {
    if (condition) return;
    std::ostringstream out;
    ((out << name_ << ": ") << ... << message);
    throw Error(out.str());
  }

  // Allocates what the op's `infer` describes.
  std::vector<Array> allocate_outputs();

  // Memory that stays valid for the kernels of this call.
  template <class T>
  T* scratch(int64_t count) {
    return static_cast<T*>(scratch_bytes(count * sizeof(T)));
  }

  bool runs_kernels() const { return runs_kernels_; }
  bool is_capturing() const;

  // 64 bits from Paddle's generator for this place.
  uint64_t fresh_seed() const;

  template <class Params>
  void launch(const Params& params) {
#ifdef PF_WITH_KERNELS
    if (runs_kernels_) return run_gpu(params, stream_);
#endif
    run_cpu(params);
  }

 private:
  struct Tensors;

  Call(const Op& op, std::vector<Attribute> attributes, Tensors& tensors);
  void bind(const std::vector<paddle::Tensor>& inputs);
  paddle::Tensor allocate(const OutputSpec& spec) const;
  void* scratch_bytes(int64_t bytes);

  const char* name_;
  Tensors& tensors_;
  bool runs_kernels_ = false;
  Stream stream_ = nullptr;
};

}  // namespace pf
