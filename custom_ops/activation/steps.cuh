// What a warp does with its part of a chunk: forward or backward.
// Each step issues all its loads, then picks the activation, then stores.
#pragma once

#include "activation/chunks.cuh"
#include "common/pack.cuh"

namespace pf {

// Has AMD's compiler finish one value before the next. Otherwise it spills for gfx906, and for
// gfx90a it never ends.
PF_DEVICE float in_turn(float value) {
#if PF_AMDGCN
  asm volatile("" : "+v"(value));
#endif
  return value;
}

template <Activation kKind, class Values>
PF_DEVICE Values activate(const Gate& gate, const Values& g, const Values& u) {
  float out[Values::kLength];
  PF_UNROLL
  for (int i = 0; i < Values::kLength; ++i) out[i] = in_turn(gate.forward<kKind>(g[i], u[i]));
  return Values::round(out);
}

// A lane's share of a chunk of output values: kParts vectors, or single values for rows at any
// alignment. Neighbouring lanes take neighbouring parts, and a chunk may span several rows.
template <class Values, int kParts>
class Parts {
 public:
  using Params = GatedParams;
  using T = typename Values::Element;
  static constexpr int kUnits = kWarpSize * kParts * Values::kLength;
  static constexpr int kMaxThreads = 256, kSharedBytes = 0;
  static constexpr bool kQuantizes = false;

  PF_DEVICE static const GatedParams& with_constants(const GatedParams& params) { return params; }
  PF_DEVICE static void finish(const GatedParams&) {}
  static int64_t threads_to_finish(const GatedParams&) { return 0; }

  // Within a chunk, one multiplication tells how many rows have ended.
  struct Layout {
    static constexpr int kShift = 21;
    static_assert(2 * kUnits * kUnits <= 1 << kShift);

    IndexDivisor width;
    int near_width;
    uint32_t reciprocal;
    uint32_t gap;  // in the input, from the end of one row of g to the start of the next

    explicit Layout(const GatedParams& params)
        : width(params.width),
          near_width(min<int64_t>(params.width, kUnits)),
          reciprocal(ceil_div(1 << kShift, near_width)) {
      const bool has_gaps = params.rows.num_experts * params.rows.capacity > 1;
      const int64_t wide_gap =
          has_gaps ? params.row_stride - (params.width << params.interleaved) : 0;
      if (wide_gap > UINT32_MAX - 2 * kUnits)
        throw std::length_error("each half of a row must hold under 2^32 values");
      gap = wide_gap;
    }

    int64_t units_per_row() const { return width.value(); }
    ChunkShape chunk_shape(int threads) const { return {threads, threads / kWarpSize * kUnits}; }
  };

 protected:
  PF_DEVICE Parts(const GatedParams& params, const Layout& layout, const Chunk& chunk)
      : params_(params),
        chunk_(chunk),
        output_(chunk.expert * params.rows.stride * params.width + chunk.first) {
    const auto [row, column] = layout.width.divide(output_);
    input_ = (output_ << params.interleaved) + row * layout.gap;
    const int phase = layout.near_width - min<int64_t>(params.width - column, layout.near_width);
    PF_UNROLL
    for (int part = 0; part < kParts; ++part) {
      const uint32_t rows_ended = (place(part) + phase) * layout.reciprocal >> Layout::kShift;
      offsets_[part] = place(part) * (1 + params.interleaved) + rows_ended * layout.gap;
    }
#if PF_PTX >= 900
    // While the previous kernel still runs.
    ptx::compute_now(input_);
    ptx::compute_now(offsets_[0]);
#endif
  }

  // Parts that are not live read the start of the chunk, which saves a branch for each.
  PF_DEVICE void load_outputs(const void* tensor, Values* values) const {
    const T* from = static_cast<const T*>(tensor) + output_;
    PF_UNROLL
    for (int part = 0; part < kParts; ++part)
      values[part] = Values::load(from + (is_live(part) ? place(part) : 0));
  }

  PF_DEVICE void load_inputs(Values* g, Values* u) const {
    const T* g_from = static_cast<const T*>(params_.g) + input_;
    const T* u_from = params_.u ? static_cast<const T*>(params_.u) + input_ : g_from;
    await_previous_kernel();
    PF_UNROLL
    for (int part = 0; part < kParts; ++part) {
      const uint32_t offset = is_live(part) ? offsets_[part] : 0;
      g[part] = Values::load(g_from + offset);
      u[part] = Values::load(u_from + offset);
    }
  }

  // Interleaved vectors arrive as two neighbours in memory, and are sorted out in registers.
  PF_DEVICE void arrange(Values* g, Values* u) const {
    if (params_.u && !params_.interleaved) return;
    PF_UNROLL
    for (int part = 0; part < kParts; ++part) {
      if (params_.u) {
        Values::unzip(g[part], u[part]);
      } else {
        u[part] = Values::all(1.0f);
      }
    }
  }

  template <bool kLikeInput>
  PF_DEVICE void store(void* tensor, const Values* values) const {
    T* to = static_cast<T*>(tensor) + (kLikeInput ? input_ : output_);
    PF_UNROLL
    for (int part = 0; part < kParts; ++part) {
      const Values stored = values[part].or_zeros(is_live(part));
      if (place(part) < chunk_.num_written)
        stored.store(to + (kLikeInput ? offsets_[part] : place(part)));
    }
  }

  PF_DEVICE int64_t output_of(int part) const { return output_ + place(part); }

  const GatedParams& params_;
  const Chunk chunk_;

 private:
  PF_DEVICE bool is_live(int part) const { return place(part) < chunk_.num_live; }
  PF_DEVICE static int place(int part) { return (part * kWarpSize + lane_idx()) * Values::kLength; }

  int64_t output_, input_;
  uint32_t offsets_[kParts];  // from `input_`
};

template <class Values, int kParts = (Values::kLength > 1 ? 2 : 16)>
struct Forward : Parts<Values, kParts> {
  static constexpr bool kSkipsPadding = kParts > 1;
  static constexpr int kThreadsPerSm = kParts > 1 ? 1024 : 1536;

  template <class... Args>
  PF_DEVICE explicit Forward(const Args&... args) : Parts<Values, kParts>(args...) {}

  PF_DEVICE static void run(const GatedParams& params, const typename Forward::Layout& layout,
                            const Chunk& chunk) {
    Forward(params, layout, chunk.of_warp(Forward::kUnits)).run_warp();
  }

  PF_DEVICE void run_warp() const {
    const GatedParams& params = this->params_;
    Values g[kParts] = {}, u[kParts];
    if (this->chunk_.num_live > 0) {
      this->load_inputs(g, u);
      this->arrange(g, u);
      dispatch_gate(params.gate.activation, [&](auto kind) {
        PF_UNROLL
        for (int part = 0; part < kParts; ++part)
          g[part] = activate<decltype(kind)::value>(params.gate, g[part], u[part]);
      });
    }
    this->template store<false>(params.out, g);
  }
};

template <class Values, int kParts = (Values::kLength > 1 ? 1 : 4)>
struct Backward : Parts<Values, kParts> {
  static constexpr bool kSkipsPadding = true;
  static constexpr int kThreadsPerSm = 1024;

  template <class... Args>
  PF_DEVICE explicit Backward(const Args&... args) : Parts<Values, kParts>(args...) {}

  PF_DEVICE static void run(const GatedParams& params, const typename Backward::Layout& layout,
                            const Chunk& chunk) {
    Backward(params, layout, chunk.of_warp(Backward::kUnits)).run_warp();
  }

  PF_DEVICE void run_warp() const {
    const GatedParams& params = this->params_;
    Values g[kParts] = {}, u[kParts] = {}, d_out[kParts];
    if (this->chunk_.num_live > 0) {
      this->load_inputs(g, u);
      this->load_outputs(params.d_out, d_out);
      this->arrange(g, u);
      dispatch_gate(params.gate.activation, [&](auto kind) {
        PF_UNROLL
        for (int part = 0; part < kParts; ++part)
          replace_by_gradients<decltype(kind)::value>(g[part], u[part], d_out[part]);
      });
    }

    if (params.interleaved) {
      PF_UNROLL
      for (int part = 0; part < kParts; ++part) Values::zip(g[part], u[part]);
    }
    this->template store<true>(params.d_g, g);
    if (params.d_u) this->template store<true>(params.d_u, u);
  }

 private:
  template <Activation kKind>
  PF_DEVICE void replace_by_gradients(Values& g, Values& u, const Values& d_out) const {
    float d_g[Values::kLength], d_u[Values::kLength];
    PF_UNROLL
    for (int i = 0; i < Values::kLength; ++i) {
      const GateGradient gradient =
          this->params_.gate.template backward<kKind>(g[i], u[i], d_out[i]);
      d_g[i] = in_turn(gradient.d_g);
      d_u[i] = in_turn(gradient.d_u);
    }
    g = Values::round(d_g);
    u = Values::round(d_u);
  }
};

}  // namespace pf
