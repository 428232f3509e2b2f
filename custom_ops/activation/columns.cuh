// How the threads of the gated kernel share a row. Each policy names the columns of one work item
// and moves them between memory and fp32 registers.
#pragma once

#include "activation/gated.h"
#include "common/pack.cuh"

namespace pf {

// kLength neighbouring columns. Unless kRagged, they are whole and on a 16-byte boundary.
template <class T, int kLength, bool kRagged>
class AdjacentColumns {
 public:
  using Element = T;
  static constexpr int kCount = kLength;

  PF_DEVICE AdjacentColumns(const GatedParams& params, int64_t item, int64_t)
      : first_(item * kCount), left_(kRagged ? params.width - first_ : kCount) {}

  PF_DEVICE void load(const T* row, float* values) const {
    read(row + first_, left_).widen(values);
  }

  template <class Out>
  PF_DEVICE void store(Out* row, const float* values) const {
    const auto pack = Pack<Out, kCount>::round(values);
    kRagged ? pack.store_some(row + first_, left_) : pack.store(row + first_);
  }

  PF_DEVICE void load_both(const T* g_row, const T* u_row, bool interleaved, float* g,
                           float* u) const {
    // Either layout is two loads, and both start before the first is needed.
    const T* from = g_row + (interleaved ? 2 * first_ : first_);
    const Pack<T, kCount> a = read(from, interleaved ? 2 * left_ : left_);
    const Pack<T, kCount> b = read(interleaved ? from + kCount : u_row + first_,
                                   interleaved ? 2 * left_ - kCount : left_);
    if (interleaved) {
      PF_UNROLL
      for (int i = 0; i < kCount / 2; ++i) {
        g[i] = a[2 * i], g[kCount / 2 + i] = b[2 * i];
        u[i] = a[2 * i + 1], u[kCount / 2 + i] = b[2 * i + 1];
      }
    } else {
      a.widen(g), b.widen(u);
    }
  }

  PF_DEVICE void store_both(T* g_row, T* u_row, bool interleaved, const float* g,
                            const float* u) const {
    static_assert(!kRagged);
    if (!interleaved) return store(g_row, g), store(u_row, u);
    float pairs[2 * kCount];
    PF_UNROLL
    for (int i = 0; i < kCount; ++i) pairs[2 * i] = g[i], pairs[2 * i + 1] = u[i];
    Pack<T, 2 * kCount>::round(pairs).store(g_row + 2 * first_);
  }

  PF_DEVICE bool has(int i) const { return i < left_; }

 private:
  PF_DEVICE static Pack<T, kCount> read(const T* from, int64_t count) {
    return kRagged ? Pack<T, kCount>::load_some(from, count) : Pack<T, kCount>::load(from);
  }

  int64_t first_, left_;
};

template <class T>
using VectorColumns = AdjacentColumns<T, kVectorLength<T>, false>;

// For rows at any alignment: item j of n takes columns j, j + n, j + 2n and so on. The accesses
// are scalar, but neighbouring threads still touch neighbouring addresses.
template <class T>
class StridedColumns {
 public:
  using Element = T;
  static constexpr int kCount = 8;

  PF_DEVICE StridedColumns(const GatedParams& params, int64_t item, int64_t items_per_row)
      : first_(item), step_(items_per_row), left_(params.width - item) {}

  PF_DEVICE void load(const T* row, float* values, bool interleaved = false) const {
    const T* from = row + (first_ << interleaved);
    T raw[kCount];
    PF_UNROLL
    for (int i = 0; i < kCount; ++i) raw[i] = has(i) ? from[i * (step_ << interleaved)] : T{};
    PF_UNROLL
    for (int i = 0; i < kCount; ++i) values[i] = to_float(raw[i]);
  }

  PF_DEVICE void store(T* row, const float* values, bool interleaved = false) const {
    T* to = row + (first_ << interleaved);
    PF_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (has(i)) to[i * (step_ << interleaved)] = from_float<T>(values[i]);
    }
  }

  PF_DEVICE void load_both(const T* g_row, const T* u_row, bool interleaved, float* g,
                           float* u) const {
    load(g_row, g, interleaved), load(u_row, u, interleaved);
  }

  PF_DEVICE void store_both(T* g_row, T* u_row, bool interleaved, const float* g,
                            const float* u) const {
    store(g_row, g, interleaved), store(u_row, u, interleaved);
  }

 private:
  PF_DEVICE bool has(int i) const { return i * step_ < left_; }

  int64_t first_, step_, left_;
};

}  // namespace pf
