// The gated activations on the CPU, one chunk of a row at a time.
#include "activation/cpu_chunk.h"

namespace pf {
namespace {

using cpu::Chunk, cpu::kChunk;

void forward(const Chunk& chunk) {
  const GatedParams& params = chunk.params;
  if (params.dtype == DType::kFloat) {
    return chunk.activate(static_cast<float*>(params.out) + chunk.output_offset());
  }
  float out[kChunk];
  chunk.activate(out);
  cpu::narrow(out, chunk.count, params.out, params.dtype, chunk.output_offset());
}

void round_each_step(const Chunk& chunk) {
  const GatedParams& params = chunk.params;
  float buffers[2][kChunk];
  const float *g = chunk.load(params.g, buffers[0]), *u = chunk.load(params.u, buffers[1]);
  dispatch_float(params.dtype, [&](auto type) {
    using T = decltype(type);
    const auto rounded = [](float x) { return to_float(from_float<T>(x)); };
    const auto* bias = static_cast<const T*>(params.bias);
    dispatch_ungated(params.gate.activation, [&](auto kind) {
      for (int64_t i = 0, at = chunk.output_offset(); i < chunk.count; ++i, ++at) {
        const int64_t column = params.bias_width.divide(at).remainder;
        const float gate = bias ? rounded(g[i] + to_float(bias[column])) : g[i];
        const float up = bias && params.u
                             ? rounded(u[i] + to_float(bias[params.bias_width.value() + column]))
                             : u[i];
        static_cast<T*>(params.out)[at] =
            from_float<T>(rounded(params.gate.ungated<decltype(kind)::value>(gate)) * up);
      }
    });
  });
}

void backward(const Chunk& chunk) {
  const GatedParams& params = chunk.params;
  float buffers[2][kChunk], d_out[kChunk], d_g[kChunk], d_u[kChunk];
  if (chunk.live) {
    const float *g = chunk.load(params.g, buffers[0]), *u = chunk.load(params.u, buffers[1]);
    cpu::widen(params.d_out, params.dtype, chunk.output_offset(), chunk.count, d_out);
    cpu::vectorized([&] {
      dispatch_gate(params.gate.activation, [&, g, u, gate = params.gate,
                                             end = chunk.count](auto kind) {
#pragma GCC ivdep
        for (int i = 0; i < end; ++i) {
          const GateGradient gradient = gate.backward<decltype(kind)::value>(g[i], u[i], d_out[i]);
          d_g[i] = gradient.d_g;
          d_u[i] = gradient.d_u;
        }
      });
    });
  } else {
    std::fill_n(d_g, chunk.count, 0.0f);
    std::fill_n(d_u, chunk.count, 0.0f);
  }
  cpu::narrow(d_g, chunk.count, params.d_g, params.dtype, chunk.input_offset(), chunk.step());
  if (!params.d_u) return;
  cpu::narrow(d_u, chunk.count, params.d_u, params.dtype, chunk.input_offset(), chunk.step());
}

}  // namespace

void run_cpu(const GatedParams& params) {
  cpu::for_each_chunk(params, kChunk,
                      params.pass == Pass::kForward    ? forward
                      : params.pass == Pass::kBackward ? backward
                                                       : round_each_step);
}

}  // namespace pf
