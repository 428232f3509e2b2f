// Quantisation on the CPU.
#include "quant/quantize.h"

#include "activation/cpu_chunk.h"
#include "quant/weight_blocks.h"

namespace pf {
namespace {

using cpu::Chunk, cpu::kChunk;

// Overwrites `size` values, a multiple of 8, by what their codes are rounded from.
template <FormatId kId>
void scale_block(const Quantizer& quantizer, BlockPlace place, bool live, float* values, int size) {
  constexpr Format kFormat = format_of(kId);
  const float largest = cpu::max_of(size, [&](int i) {
    return !kFormat.overlooks_nan() && values[i] != values[i] ? kInfinity : fabsf(values[i]);
  });
  const BlockScale scale = quantizer.scale_for<kId>(largest, place.expert);
  for (int i = 0; i < size; ++i) {
    values[i] *= scale.gain;
    if (kFormat.scaling == Scaling::kFlooredFloat) values[i] /= scale.range;
  }
  if (!scale.has_codes) std::fill_n(values, size, 0.0f);
  quantizer.store<kId>(place, live ? scale.bits : 0);
}

template <Code kCode>
void store_codes(const float* values, int num_bytes, uint8_t* to) {
  if constexpr (kCode == Code::kE4m3) {
    cpu::narrow(values, num_bytes, to, DType::kFp8, 0);
  } else {
    for (int i = 0; i < num_bytes; ++i)
      to[i] = kCode == Code::kInt8 ? to_int8(values[i])
                                   : append_e2m1(append_e2m1(0, values[2 * i + 1]), values[2 * i]);
  }
}

// Writes the codes of `count` values from code `first` of `out` on, and the scales of their blocks
// from `place` on. `values` is overwritten, and must be padded with zeros to a multiple of 128.
void store_blocks(const Quantizer& quantizer, BlockPlace place, bool live, float* values, int count,
                  void* out, int64_t first) {
  const auto store = [&](auto id) {
    constexpr FormatId kId = decltype(id)::value;
    constexpr Format kFormat = format_of(kId);
    cpu::vectorized([&] {
      const int size = kFormat.block == kWholeRow ? round_up(count, 8) : kFormat.block;
      for (int start = 0; start < count; start += size, ++place.block)
        scale_block<kId>(quantizer, place, live, values + start, size);
      store_codes<kFormat.code>(values, count / kFormat.codes_per_byte(),
                                static_cast<uint8_t*>(out) + first / kFormat.codes_per_byte());
    });
  };
  dispatch_block_format(quantizer.format, store);
  dispatch_row_format(quantizer.format, store);
}

void quantize(const QuantizeParams& params, const Chunk& chunk) {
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

void run_cpu(const QuantizeParams& params) {
  // A chunk is a whole row if that shares one scale.
  const bool takes_rows = format_of(params.quantizer.format).block == kWholeRow;
  cpu::for_each_chunk(params, takes_rows ? params.width : kChunk,
                      [&](const Chunk& chunk) { quantize(params, chunk); });
  for (int64_t index = 0; index < params.quantizer.num_spare_words; ++index)
    params.quantizer.clear_spare_word(index, params.rows.capacity);
}

void run_cpu(const WeightBlocksParams& params) {
  constexpr int kSide = WeightBlocksParams::kSide, kSize = kSide * kSide;
  cpu::parallel_for(params.num_blocks(), kSize, [&](int64_t first, int64_t last) {
    std::vector<float> values(kSize);
    for (int64_t block = first; block < last; ++block) {
      const auto corner = params.corner_of(block);
      for (int i = 0; i < kSize; ++i)
        values[i % kSide * kSide + i / kSide] =
            params.weights[corner.weight + i / kSide * params.width + i % kSide];
      const BlockScale scale = params.scale_for(cpu::max_of(
          kSize, [&](int i) { return values[i] != values[i] ? kInfinity : fabsf(values[i]); }));
      for (float& value : values) value = scale.has_codes ? value * scale.gain : 0.0f;
      for (int n = 0; n < kSide; ++n)
        cpu::narrow(&values[n * kSide], kSide, params.codes, DType::kFp8,
                    corner.code + n * params.depth);
      params.scales[block] = bit_cast<float>(scale.bits);
    }
  });
}

}  // namespace pf
