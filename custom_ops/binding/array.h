// A tensor as an op sees it: a name for messages, a shape, a type and a pointer.
#pragma once

#include <initializer_list>
#include <ostream>
#include <string_view>
#include <vector>

#include "common/views.h"

namespace paddle {
class Tensor;
}

namespace pf {

// Safe to use on the partial knowledge of shape inference: what is missing reads as kUnknown.
class Shape {
 public:
  static constexpr int kMaxRank = 9;  // Paddle's limit
  static constexpr int64_t kUnknown = -1;

  Shape() = default;
  Shape(std::initializer_list<int64_t> dims) : Shape(dims.begin(), dims.end()) {}
  Shape(const int64_t* first, const int64_t* last) {
    while (first != last && rank_ < kMaxRank) dims_[rank_++] = *first++;
  }

  int rank() const { return rank_; }
  const int64_t* begin() const { return dims_; }
  const int64_t* end() const { return dims_ + rank_; }

  // A negative axis counts from the end.
  bool has_axis(int64_t axis) const { return -rank_ <= axis && axis < rank_; }
  int index_of(int64_t axis) const { return axis < 0 ? axis + rank_ : axis; }
  int64_t operator[](int64_t axis) const {
    return has_axis(axis) ? dims_[index_of(axis)] : kUnknown;
  }

  Shape with(int64_t axis, int64_t size) const {
    Shape changed = *this;
    if (has_axis(axis)) changed.dims_[index_of(axis)] = size;
    return changed;
  }

  Shape slice(int first, int last) const {
    return {dims_ + min(first, rank_), dims_ + clamp(last, min(first, rank_), rank_)};
  }

  Shape followed_by(int64_t size) const {
    Shape longer = *this;
    if (rank_ < kMaxRank) longer.dims_[longer.rank_++] = size;
    return longer;
  }

  Shape leading() const { return slice(0, rank_ - 1); }

  int64_t numel() const {
    int64_t product = 1;
    for (int64_t size : *this) {
      if (size < 0 || __builtin_mul_overflow(product, size, &product)) return kUnknown;
    }
    return product;
  }

  bool operator==(const Shape& other) const {
    for (int axis = 0; axis < rank_; ++axis) {
      if (dims_[axis] != other[axis]) return false;
    }
    return rank_ == other.rank_;
  }

 private:
  int64_t dims_[kMaxRank] = {};
  int rank_ = 0;
};

// `derive(size)`, unless the size is unknown.
template <class Derive>
int64_t if_known(int64_t size, Derive derive) {
  return size < 0 ? Shape::kUnknown : derive(size);
}

inline std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  out << '[';
  for (int axis = 0; axis < shape.rank(); ++axis) out << (axis ? ", " : "") << shape[axis];
  return out << ']';
}

std::ostream& operator<<(std::ostream& out, DType dtype);

struct Array {
  std::string_view name;
  bool present = false;
  Shape shape;
  DType dtype = DType::kOther;
  void* data = nullptr;

  // Only `Call::view` and `Call::rows` give an op a matrix that is not contiguous. Leading axes
  // count as one if their rows are evenly spaced.
  bool contiguous = true, is_matrix = true;
  bool is_copy = false;  // of a view
  int64_t row_stride = 0, column_stride = 1;

  const paddle::Tensor* source = nullptr;  // null during inference

  explicit operator bool() const { return present; }

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

// What an op says of one of its outputs.
struct OutputSpec {
  Shape shape;
  DType dtype;
  Shape strides = {};  // row-major when empty
};

// Outputs that an op declares but leaves out of these are empty.
using OutputSpecs = std::vector<OutputSpec>;

}  // namespace pf
