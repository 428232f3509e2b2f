// Dropout masks: where a value's mask entry is, and how a mask is drawn.
#pragma once

#include "common/philox.h"
#include "common/views.h"

namespace pf {

// Maps the rows of a window to positions in the mask of the full tensor. Axes that the window
// covers whole are merged, so a whole tensor is one row.
struct WindowMap {
  static constexpr int kMaxAxes = 8;  // Paddle has nine at most, and the innermost joins the row

  int64_t origin = 0;
  IndexDivisor width;
  int num_axes = 0;  // above the row, innermost first
  IndexDivisor sizes[kMaxAxes];
  int64_t strides[kMaxAxes] = {};

  PF_HD int64_t row_position(int64_t row) const {
    int64_t position = origin;
    PF_UNROLL
    for (int axis = 0; axis < kMaxAxes; ++axis) {
      if (axis == num_axes - 1) return position + row * strides[axis];
      if (num_axes == 0) break;
      const auto [outer, index] = sizes[axis].divide(row);
      position += index * strides[axis];
      row = outer;
    }
    return position;
  }
};

struct Mask {
  const uint8_t* bytes = nullptr;
  bool packed = false;

  // Bit i says whether position + i is kept, for i < count <= 8. Reads nothing beyond them.
  PF_HD uint32_t keep_bits(int64_t position, int count) const {
    uint32_t bits = 0;
    if (packed) {
      const int shift = position & 7;
      bits = bytes[position >> 3];
      if (shift + count > 8) bits |= bytes[(position >> 3) + 1] << 8;
      return bits >> shift & ((1u << count) - 1);
    }
    if (count == 8 && is_aligned(bytes + position, 8)) {
      // Set the top bit of each non-zero byte, then gather those bits with one multiply.
      constexpr uint64_t kLow = 0x7f7f7f7f7f7f7f7f;
      const uint64_t entries = *reinterpret_cast<const uint64_t*>(bytes + position);
      return ((((entries & kLow) + kLow) | entries) & ~kLow) * 0x0002040810204081 >> 56;
    }
    PF_UNROLL
    for (int i = 0; i < 8; ++i) bits |= (i < count && bytes[position + i]) << i;
    return bits;
  }
};

struct ApplyMaskParams {
  DType dtype;
  const void* x;
  void* out;
  int64_t numel;
  Mask mask;
  WindowMap window;
  float keep_prob;

  // Bit i says whether value `first + i` of x is kept, for i < count <= 8.
  PF_HD uint32_t keep_bits(int64_t first, int count) const {
    if (keep_prob == 0) return 0;
    if (window.num_axes == 0) return mask.keep_bits(window.origin + first, count);

    auto [row, column] = window.width.divide(first);
    uint32_t bits = 0;
    for (int done = 0; done < count; ++row, column = 0) {
      const int part = min<int64_t>(count - done, window.width.value() - column);
      bits |= mask.keep_bits(window.row_position(row) + column, part) << done;
      done += part;
    }
    return bits;
  }

  // A select and not a product, so that a dropped infinity or NaN gives 0.
  PF_HD float apply(float value, bool keep) const { return keep ? value / keep_prob : 0.0f; }
};

struct MakeMaskParams {
  uint8_t* bytes;
  int64_t numel;
  uint64_t seed, offset;
  uint64_t keep_below;  // keep_prob * 2^32

  // Value i is kept if word i % 4 of philox(seed, {i / 4, offset}) is below the threshold.
  // Users store these masks and seeds, so the rule is fixed.
  PF_HD uint8_t byte(int64_t index) const {
    uint32_t bits = 0;
    PF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Bits128 random = philox(seed, {static_cast<uint64_t>(2 * index + half), offset});
      const uint64_t words[] = {random.low & 0xffffffff, random.low >> 32, random.high & 0xffffffff,
                                random.high >> 32};
      PF_UNROLL
      for (int i = 0; i < 4; ++i) bits |= (words[i] < keep_below) << (4 * half + i);
    }
    return bits & ((1u << min<int64_t>(numel - 8 * index, 8)) - 1);
  }
};

void run_gpu(const ApplyMaskParams& params, Stream stream);
void run_cpu(const ApplyMaskParams& params);
void run_gpu(const MakeMaskParams& params, Stream stream);
void run_cpu(const MakeMaskParams& params);

}  // namespace pf
