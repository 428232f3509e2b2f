// A token's row in the registers of one block, on its way to its experts.
#pragma once

#include "moe/route_and_dispatch.h"
#include "quant/store.cuh"

namespace pf {

// A thread holds two vectors. They are neighbours if they are to be quantised, as one run.
class HeldRow {
 public:
  static constexpr int kThreads = 512;

  struct Layout {
    uint32_t vectors;                 // of the row
    uint8_t code_bytes, scale_bytes;  // of a run, and of a scale; 0 if the row is copied
    uint8_t log2_block;               // of the threads that share a scale

    explicit Layout(const RouteAndDispatchParams& params) {
      const Format format = format_of(params.quantize.quantizer.format);
      const bool quantizes = !params.quantize.is_empty();
      vectors = (quantizes ? 2 * params.quantize.width : params.dispatch.row_bytes) / kVectorBytes;
      code_bytes = quantizes ? kRunLength / format.codes_per_byte() : 0;
      scale_bytes = quantizes ? format.scale_bytes() : 0;
      log2_block = __builtin_ctz(format.block == kWholeRow ? kThreads : format.block / kRunLength);
    }
  };

  static bool suits(const RouteAndDispatchParams& params) {
    const QuantizeParams& quantize = params.quantize;
    const DispatchParams& dispatch = params.dispatch;
    if (quantize.is_empty()) {
      return dispatch.row_bytes % kVectorBytes == 0 && is_aligned(dispatch.x, kVectorBytes) &&
             dispatch.row_bytes <= 2 * kThreads * kVectorBytes && !dispatch.scaling.scales;
    }
    return size_of(quantize.dtype) == 2 && quantize.width % kRunLength == 0 &&
           quantize.width <= kThreads * kRunLength && is_aligned(quantize.g, kVectorBytes);
  }

  PF_DEVICE HeldRow(const RouteAndDispatchParams& params, const Layout& layout, uint32_t token)
      : params_(params), layout_(layout) {
    const auto* rows =
        static_cast<const Words*>(layout.code_bytes ? params.quantize.g : params.dispatch.x);
    PF_UNROLL
    for (int i = 0; i < 2; ++i)
      held_[i] = has(i) ? rows[token * layout.vectors + column(i)] : Words{};
  }

  // The whole block calls this. It leaves the codes in the first vector.
  PF_DEVICE void quantize(Block& block) {
    using Id = FormatId;
    if (!layout_.code_bytes) return;
    dispatch_among<Id::kFp8Block, Id::kFp8BlockUe8m0, Id::kFp8Token, Id::kInt8Token, Id::kMxfp8,
                   Id::kMxfp4, Id::kNvfp4>(params_.quantize.quantizer.format, [&](auto id) {
      if (params_.quantize.dtype != DType::kHalf)
        return quantize_as<decltype(id)::value, BFloat16>(block);
      quantize_as<decltype(id)::value, Half>(block);
    });
  }

  // Lane k has the row of choice k, or -1. This block writes every `step`-th one.
  PF_DEVICE void write_rows(int own_row, int first, int count, int step) const {
    if (!ballot(has(0))) return;
    const uint32_t row_bytes = params_.dispatch.row_bytes,
                   unit = layout_.code_bytes ? layout_.code_bytes : kVectorBytes;
    char* out = static_cast<char*>(params_.dispatch.out) + thread_idx() * unit;
    const bool has_second = !layout_.code_bytes && has(1);
    for_each_spread(first, count, step, [&](int k) {
      const int row = shuffle(own_row, k);
      if (row < 0 || !has(0)) return;
      auto* to = reinterpret_cast<float*>(out + uint64_t{row_bytes} * static_cast<uint32_t>(row));
      if (unit < kVectorBytes)
        return Pack<float, 2>{{held_[0].words[0], held_[0].words[1]}}.store(to);
      held_[0].store(to);
      if (has_second) held_[1].store(to + kThreads * Words::kLength);
    });
  }

  // The threads that share a scale share out the choices.
  PF_DEVICE void write_scales(int own_expert, int own_row, int count) const {
    if (!layout_.code_bytes || !ballot(has(0))) return;
    Quantizer quantizer = params_.quantize.quantizer;
    quantizer.scales = params_.dispatch.scales.to;
    const uint32_t sharers = 1 << layout_.log2_block, block = thread_idx() >> layout_.log2_block;
    for_each_spread(0, count, sharers, [&](int first) {
      const int k = first + (thread_idx() & (sharers - 1)), lane = min(k, count - 1);
      const int expert = shuffle(own_expert, lane), row = shuffle(own_row, lane);
      if (k >= count || row < 0 || block >= quantizer.num_blocks) return;
      const auto [table, place] = params_.dispatch.scale_row(expert, row);
      if (layout_.scale_bytes == 4) return quantizer.store_word({table, place, block}, scale_bits_);
      quantizer.store_byte({table, place, block}, scale_bits_);
    });
  }

 private:
  using Words = Vector<float>;

  PF_DEVICE uint32_t column(int i) const {
    return layout_.code_bytes ? 2 * thread_idx() + i : thread_idx() + i * kThreads;
  }
  PF_DEVICE bool has(int i) const { return column(i) < layout_.vectors; }

  template <FormatId kId, class T>
  PF_DEVICE void quantize_as(Block& block) {
    constexpr Format kFormat = format_of(kId);
    Run<T> values;
    __builtin_memcpy(&values, held_, sizeof values);
    uint32_t largest = values.template largest_magnitude<kFormat.overlooks_nan()>();
    if constexpr (kFormat.block == kWholeRow) {
      largest = block.reduce(largest, Max{});
    } else {
      if (!ballot(has(0))) return;
      largest = group_reduce(largest, kFormat.block / kRunLength, Max{});
    }
    const BlockScale scale = params_.quantize.quantizer.scale_for<kId>(bit_cast<float>(largest), 0);
    const Codes<kId> codes = encode<kId>(values, scale, true);
    __builtin_memcpy(&held_[0], &codes, sizeof codes);
    scale_bits_ = scale.bits;
  }

  const RouteAndDispatchParams& params_;
  const Layout& layout_;
  Words held_[2];
  uint32_t scale_bits_ = 0;
};

}  // namespace pf
