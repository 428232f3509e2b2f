// The gated activations on the CPU, one chunk of a row at a time.
#include <algorithm>
#include <vector>

#include "activation/gated.h"
#include "common/cpu_convert.h"
#include "quant/store_cpu.h"

namespace pf {
namespace {

constexpr int kChunk = 512;

struct Chunk {
  const GatedParams& params;
  int64_t expert, row, column;
  int count;
  bool live;

  int step() const { return params.interleaved ? 2 : 1; }
  int64_t flat_row() const { return expert * params.rows.capacity + row; }
  int64_t input_offset() const { return flat_row() * params.row_stride + column * step(); }
  int64_t output_offset() const { return flat_row() * params.width + column; }

  // Contiguous float32 is read where it lies. Other types are widened, and an absent u is 1.
  const float* load(const void* tensor, float* buffer) const {
    if (tensor && params.dtype == DType::kFloat && !params.interleaved) {
      return static_cast<const float*>(tensor) + input_offset();
    }
    if (tensor) {
      cpu::widen(tensor, params.dtype, input_offset(), count, buffer, step());
    } else {
      std::fill_n(buffer, count, 1.0f);
    }
    return buffer;
  }

  void activate(float* out) const {
    if (!live) {
      std::fill_n(out, count, 0.0f);
      return;
    }
    float buffers[2][kChunk];
    const float* g = load(params.g, buffers[0]);
    if (params.gate.activation == Activation::kIdentity) {
      std::copy_n(g, count, out);
      return;
    }
    const float* u = load(params.u, buffers[1]);
    cpu::vectorized([&] {
      dispatch_gate(params.gate.activation, [=, gate = params.gate, end = count](auto kind) {
      // GCC 12 vectorises this loop under `ivdep`, but not under `omp simd`.
#pragma GCC ivdep
        for (int i = 0; i < end; ++i) out[i] = gate.forward<decltype(kind)::value>(g[i], u[i]);
      });
    });
  }
};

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

// A chunk is a whole row if that shares one scale.
void quantize(const Chunk& chunk) {
  const GatedParams& params = chunk.params;
  std::vector<float> values(round_up(chunk.count, 128));
  for (int first = 0; first < chunk.count; first += kChunk) {
    Chunk part = chunk;
    part.column += first;
    part.count = min(kChunk, chunk.count - first);
    part.activate(&values[first]);

    // Rounding to the input's type makes the fused op equal to the two separate ones.
    float rounded[kChunk];
    cpu::narrow(&values[first], part.count, rounded, params.dtype, 0);
    cpu::widen(rounded, params.dtype, 0, part.count, &values[first]);
  }

  const uint32_t block = chunk.column / max(format_of(params.quantizer.format).block, 1);
  store_blocks(params.quantizer,
               {static_cast<uint32_t>(chunk.expert), static_cast<uint32_t>(chunk.row), block},
               chunk.live, values.data(), chunk.count, params.out, chunk.output_offset());
}

}  // namespace

void run_cpu(const GatedParams& params) {
  const Rows& rows = params.rows;
  const auto run = params.pass == Pass::kForward    ? forward
                   : params.pass == Pass::kBackward ? backward
                   : params.pass == Pass::kQuantize ? quantize
                                                    : round_each_step;

  // Number the rows to visit, so that the threads get equal shares whatever the skew.
  std::vector<int64_t> starts(rows.num_experts + 1);
  for (int64_t expert = 0; expert < rows.num_experts; ++expert) {
    starts[expert + 1] =
        starts[expert] + (rows.zero_padding ? rows.capacity : rows.num_live(expert));
  }

  const bool takes_rows = format_of(params.quantizer.format).block == kWholeRow;
  const int64_t length = takes_rows ? params.width : kChunk,
                chunks_per_row = ceil_div(params.width, length);
  cpu::parallel_for(
      starts.back() * chunks_per_row, min(params.width, length), [&](int64_t first, int64_t last) {
        int64_t expert = 0;
        for (int64_t index = first; index < last; ++index) {
          const int64_t visited = index / chunks_per_row, column = index % chunks_per_row * length;
          while (starts[expert + 1] <= visited) ++expert;
          const int64_t row = visited - starts[expert];
          const int count = min(length, params.width - column);
          run({.params = params,
               .expert = expert,
               .row = row,
               .column = column,
               .count = count,
               .live = row < rows.num_live(expert)});
        }
      });

  for (int64_t index = 0; index < params.quantizer.num_spare_words; ++index)
    params.quantizer.clear_spare_word(index, rows.capacity);
}

}  // namespace pf
