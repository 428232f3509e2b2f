// What a thread block does with one chunk when it quantises: blocks of a row, or whole rows.
#pragma once

#include "activation/steps.cuh"
#include "quant/quantize.h"
#include "quant/store.cuh"

namespace pf {

// Without an activation a run has half the loads, so a lane takes two to keep as many in flight.
enum class Source { kPlain, kGated, kEitherRagged };

template <class T, Source kSource>
class Runs {
 public:
  static constexpr bool kRagged = kSource == Source::kEitherRagged;
  static constexpr int kCount = kSource == Source::kPlain ? 2 : 1;

  PF_DEVICE static RunPlace place_of(const QuantizeParams& params, uint32_t expert, uint32_t row,
                                     uint32_t run, bool written) {
    const uint32_t whole_runs = static_cast<uint64_t>(params.width) / kRunLength;
    const int left = run < whole_runs               ? kRunLength
                     : kRagged && run == whole_runs ? params.width % kRunLength
                                                    : 0;
    const int64_t rows = int64_t{expert} * static_cast<uint32_t>(params.rows.stride) + row,
                  column = int64_t{run} * kRunLength;
    return {rows * params.row_stride + (column << shift_of(params)), rows * params.width + column,
            written ? left : 0};
  }

  // What is not loaded is 0.
  PF_DEVICE void load(int index, const QuantizeParams& params, RunPlace place, bool live) {
    const int shift = shift_of(params);
    const auto read = [&](const void* tensor, int skipped) {
      const T* from = static_cast<const T*>(tensor) + place.input;
      if (kRagged) return Run<T>::load_some(from, live ? place.left * (1 + shift) - skipped : 0);
      return live && place.left > 0 ? Run<T>::load(from) : Run<T>{};
    };
    values_[index] = read(params.g, 0);
    if (is_gated(params)) up_ = read(params.u, shift * kRunLength);
  }

  // Rounding to T makes the fused op equal to the two separate ones.
  PF_DEVICE void activate(const QuantizeParams& params) {
    if (!is_gated(params)) return;
    if (params.interleaved) Run<T>::unzip(values_[0], up_);
    dispatch_swiglu(params.gate.activation, [&](auto kind) {
      values_[0] = pf::activate<decltype(kind)::value>(params.gate, values_[0], up_);
    });
  }

  PF_DEVICE const Run<T>& operator[](int index) const { return values_[index]; }

 private:
  PF_DEVICE static int shift_of(const QuantizeParams& params) {
    return kSource != Source::kPlain && params.interleaved;
  }

  PF_DEVICE static bool is_gated(const QuantizeParams& params) {
    return kRagged ? params.u != nullptr : kSource == Source::kGated;
  }

  Run<T> values_[kCount], up_ = {};
};

struct QuantizingStep {
  using Params = QuantizeParams;
  static constexpr bool kSkipsPadding = true, kQuantizes = true;
  static constexpr int kThreadsPerSm = 1024;

  PF_DEVICE static const QuantizeParams& with_constants(const QuantizeParams& params) {
    return params;
  }

  // After their chunks, the threads clear what pads the scales.
  PF_DEVICE static void finish(const QuantizeParams& params) {
    if (!params.quantizer.num_spare_words) return;
    await_previous_kernel();
    PF_UNROLL_BY(1)
    for (int64_t i = grid_thread_idx(); i < params.quantizer.num_spare_words;
         i += num_grid_threads())
      params.quantizer.clear_spare_word(i, params.rows.capacity);
  }

  static int64_t threads_to_finish(const QuantizeParams& params) {
    return params.quantizer.num_spare_words;
  }
};

// A unit is a run, and a row is padded to whole blocks.
template <class T, Source kSource>
struct QuantizeBlocks : QuantizingStep {
  using Values = Runs<T, kSource>;
  static constexpr int kMaxThreads = 256, kSharedBytes = 0;

  struct Layout {
    SmallDivisor runs_per_row;

    explicit Layout(const QuantizeParams& params)
        : runs_per_row(round_up(params.width, format_of(params.quantizer.format).block) /
                       kRunLength) {}

    int64_t units_per_row() const { return runs_per_row.value(); }
    ChunkShape chunk_shape(int threads) const { return {threads, threads * Values::kCount}; }
  };

  PF_DEVICE static void run(const QuantizeParams& params, const Layout& layout,
                            const Chunk& whole) {
    const Chunk chunk = whole.of_warp(kWarpSize * Values::kCount);
    if (chunk.num_written == 0) return;

    Values values;
    SmallDivisor::Result at[Values::kCount];
    RunPlace places[Values::kCount];
    const auto unit = [](int i) { return i * kWarpSize + lane_idx(); };
    PF_UNROLL
    for (int i = 0; i < Values::kCount; ++i) {
      at[i] = layout.runs_per_row.divide(chunk.first + unit(i));
      places[i] = Values::place_of(params, chunk.expert, at[i].quotient, at[i].remainder,
                                   unit(i) < chunk.num_written);
    }
    await_previous_kernel();
    PF_UNROLL
    for (int i = 0; i < Values::kCount; ++i)
      values.load(i, params, places[i], unit(i) < chunk.num_live);
    values.activate(params);

    const Quantizer& quantizer = params.quantizer;
    dispatch_block_format(quantizer.format, [&](auto id) {
      constexpr FormatId kId = decltype(id)::value;
      constexpr uint32_t kLanes = format_of(kId).block / kRunLength;
      PF_UNROLL
      for (int i = 0; i < Values::kCount; ++i) {
        const uint32_t own = values[i].template largest_magnitude<format_of(kId).overlooks_nan()>();
        const BlockScale scale = quantizer.scale_for<kId>(
            bit_cast<float>(group_reduce(own, kLanes, Max{})), chunk.expert);
        const bool live = unit(i) < chunk.num_live;
        store_codes<kId, Values::kRagged>(values[i], scale, live, params.out, places[i]);
        if (lane_idx() % kLanes == 0 && places[i].left > 0)
          quantizer.store<kId>({chunk.expert, at[i].quotient, at[i].remainder / kLanes},
                               live ? scale.bits : 0);
      }
    });
  }
};

// A unit is a row, which a few warps hold. One too long for them is loaded in turns, and twice.
template <class T, Source kSource>
struct QuantizeRows : QuantizingStep {
  using Values = Runs<T, kSource>;
  static constexpr int kMaxThreads = 512, kSharedBytes = kMaxWarps * sizeof(uint32_t);
  static constexpr int kPerWarp = kWarpSize * Values::kCount * kRunLength;

  struct Layout {
    int turns;
    SmallDivisor warps_per_row;

    explicit Layout(const QuantizeParams& params)
        : turns(ceil_div(params.width, kPerWarp * kMaxThreads / kWarpSize)),
          warps_per_row(ceil_div(params.width, int64_t{kPerWarp} * turns)) {}

    int64_t units_per_row() const { return 1; }

    ChunkShape chunk_shape(int threads) const {
      const int each = warps_per_row.value() * kWarpSize, rows = max(threads / each, 1);
      return {rows * each, rows};
    }
  };

  PF_DEVICE static void run(const QuantizeParams& params, const Layout& layout,
                            const Chunk& chunk) {
    const SmallDivisor::Result warp = layout.warps_per_row.divide(warp_idx());
    const int unit = warp.quotient, warps = layout.warps_per_row.value();
    const bool live = unit < chunk.num_live, written = unit < chunk.num_written;
    const uint32_t row = chunk.first + unit;
    const auto place_at = [&](int turn, int i) {
      const uint32_t first = (turn * warps + warp.remainder) * Values::kCount + i;
      return Values::place_of(params, chunk.expert, row, first * kWarpSize + lane_idx(), written);
    };

    await_previous_kernel();
    uint32_t largest = 0;
    const int last = layout.turns - 1;
    for_each_spread(-last, last + 1, 1, [&](int step) {
      const int turn = step < 0 ? -step : step;
      Values values;
      PF_UNROLL
      for (int i = 0; i < Values::kCount; ++i) values.load(i, params, place_at(turn, i), live);
      if (live) values.activate(params);
      PF_UNROLL
      for (int i = 0; i < Values::kCount; ++i)
        largest = max(largest, values[i].template largest_magnitude<false>());
      if (step < 0) return;
      if (step == 0) largest = largest_of_warps(largest, unit * warps, warps);

      dispatch_row_format(params.quantizer.format, [&](auto id) {
        constexpr FormatId kId = decltype(id)::value;
        const BlockScale scale = params.quantizer.scale_for<kId>(bit_cast<float>(largest), 0);
        PF_UNROLL
        for (int i = 0; i < Values::kCount; ++i)
          store_codes<kId, Values::kRagged>(values[i], scale, live, params.out, place_at(turn, i));
        if (written && turn == 0 && warp.remainder == 0 && lane_idx() == 0)
          params.quantizer.store<kId>({chunk.expert, row, 0}, scale.bits);
      });
    });
  }

 private:
  PF_DEVICE static uint32_t largest_of_warps(uint32_t own, int first, int count) {
    auto* of_warps = reinterpret_cast<uint32_t*>(shared_memory());
    own = warp_reduce(own, Max{});
    if (lane_idx() == 0) of_warps[warp_idx()] = own;
    __syncthreads();
    return warp_reduce(lane_idx() < count ? of_warps[first + lane_idx()] : 0, Max{});
  }
};

// A common activation with int32 counts gets a copy of a step for each format, in which all that is
// constant. Small calls are bound by the length of their path, and FP4 by its instructions.
template <class Step, Activation kKind, FormatId kId>
struct Pinned : Step {
  PF_DEVICE static QuantizeParams with_constants(QuantizeParams params) {
    params.gate.activation = kKind;
    params.gate.beta = 1;
    params.interleaved = false;
    params.rows.counts.dtype = DType::kInt32;
    params.quantizer.format = kId;
    params.quantizer.range_code = 0;
    if (format_of(kId).scale_bytes() == 4) params.quantizer.scales.swizzled = false;
    return params;
  }
};

}  // namespace pf
