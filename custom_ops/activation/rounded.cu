// The gated kernel with the arithmetic of Paddle's fused_bias_act, which rounds after each step.
#include "activation/gated_kernel.cuh"
#include "activation/steps.cuh"

namespace pf {
namespace {

template <class Values, int kParts = (Values::kLength > 1 ? 2 : 4)>
struct RoundedForward : Parts<Values, kParts> {
  using T = typename Values::Element;
  static constexpr bool kSkipsPadding = false;
  static constexpr int kThreadsPerSm = 1024;

  template <class... Args>
  PF_DEVICE explicit RoundedForward(const Args&... args) : Parts<Values, kParts>(args...) {}

  PF_DEVICE static void run(const GatedParams& params,
                            const typename RoundedForward::Layout& layout, const Chunk& chunk) {
    RoundedForward(params, layout, chunk.of_warp(RoundedForward::kUnits)).run_warp();
  }

  PF_DEVICE void run_warp() const {
    const GatedParams& params = this->params_;
    if (this->chunk_.num_live == 0) return;
    Values g[kParts], u[kParts];
    this->load_inputs(g, u);
    this->arrange(g, u);
    PF_UNROLL
    for (int part = 0; part < kParts && params.bias; ++part) {
      const T* bias = static_cast<const T*>(params.bias) +
                      params.bias_width.divide(this->output_of(part)).remainder;
      g[part] = each(g[part], Values::load(bias), Sum{});
      if (params.u) u[part] = each(u[part], Values::load(bias + params.bias_width.value()), Sum{});
    }
    dispatch_ungated(params.gate.activation, [&](auto kind) {
      PF_UNROLL
      for (int part = 0; part < kParts; ++part) {
        const Values activated = each(g[part], g[part], [&](float x, float) {
          return params.gate.ungated<decltype(kind)::value>(x);
        });
        g[part] = each(activated, u[part], [](float a, float b) { return a * b; });
      }
    });
    this->template store<false>(params.out, g);
  }

 private:
  template <class Op>
  PF_DEVICE static Values each(const Values& a, const Values& b, Op op) {
    float results[Values::kLength];
    PF_UNROLL
    for (int i = 0; i < Values::kLength; ++i) results[i] = op(a[i], b[i]);
    return Values::round(results);
  }
};

}  // namespace

void round_each_step_on_gpu(const GatedParams& params, Stream stream) {
  dispatch_float_on_host(params.dtype, [&](auto type) {
    using T = decltype(type);
    if (allows_vectors(params) && is_aligned(params.bias, kVectorBytes) &&
        (!params.bias || params.bias_width.value() % kVectorLength<T> == 0))
      return launch_gated<RoundedForward<Vector<T>>>(params, kVectorLength<T>, stream);
    launch_gated<RoundedForward<Single<T>>>(params, 1, stream);
  });
}

}  // namespace pf
