// A piece of a row, as the CPU loads and activates it.
#pragma once

#include <algorithm>
#include <vector>

#include "activation/gated.h"
#include "common/cpu_convert.h"

namespace pf::cpu {

constexpr int kChunk = 512;

struct Chunk {
  const GatedParams& params;
  int64_t expert, row, column;
  int count;
  bool live;

  int step() const { return params.interleaved ? 2 : 1; }
  int64_t flat_row() const { return expert * params.rows.stride + row; }
  int64_t input_offset() const { return flat_row() * params.row_stride + column * step(); }
  int64_t output_offset() const { return flat_row() * params.width + column; }

  // Contiguous float32 is read where it lies. Other types are widened, and an absent u is 1.
  const float* load(const void* tensor, float* buffer) const {
    if (tensor && params.dtype == DType::kFloat && !params.interleaved) {
      return static_cast<const float*>(tensor) + input_offset();
    }
    if (tensor) {
      widen(tensor, params.dtype, input_offset(), count, buffer, step());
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
    vectorized([&] {
      dispatch_gate(params.gate.activation, [=, gate = params.gate, end = count](auto kind) {
      // GCC 12 vectorises this loop under `ivdep`, but not under `omp simd`.
#pragma GCC ivdep
        for (int i = 0; i < end; ++i) out[i] = gate.forward<decltype(kind)::value>(g[i], u[i]);
      });
    });
  }
};

// Calls `run(chunk)` for each `length` columns of the rows that are written.
template <class Run>
void for_each_chunk(const GatedParams& params, int64_t length, Run run) {
  const Rows& rows = params.rows;

  // Number the rows to visit, so that the threads get equal shares whatever the skew.
  std::vector<int64_t> starts(rows.num_experts + 1);
  for (int64_t expert = 0; expert < rows.num_experts; ++expert) {
    starts[expert + 1] =
        starts[expert] + (rows.zero_padding ? rows.capacity : rows.num_live(expert));
  }

  const int64_t chunks_per_row = ceil_div(params.width, length);
  parallel_for(
      starts.back() * chunks_per_row, min(params.width, length), [&](int64_t first, int64_t last) {
        int64_t expert = 0;
        for (int64_t index = first; index < last; ++index) {
          const int64_t visited = index / chunks_per_row, column = index % chunks_per_row * length;
          while (starts[expert + 1] <= visited) ++expert;
          const int64_t row = visited - starts[expert];
          const int count = min(length, params.width - column);
          run(Chunk{.params = params,
                    .expert = expert,
                    .row = rows.first_live(expert) + row,
                    .column = column,
                    .count = count,
                    .live = row < rows.num_live(expert)});
        }
      });
}

}  // namespace pf::cpu
