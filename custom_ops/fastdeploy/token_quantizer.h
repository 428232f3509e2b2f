// Per-token FP8 into buffers that the op already has.
#pragma once

#include "activation/gating.h"
#include "quant/quantize.h"

namespace pf {

// `codes` and `scales` are contiguous, with a row for each of those of the argument `x`.
inline QuantizeParams read_token_quantizer(const Call& call, std::string_view x, void* codes,
                                           void* scales) {
  const Gating identity{.gate = {Activation::kIdentity}, .x = x, .has_up = false};
  QuantizeParams params{read_gated(call, identity, Pass::kQuantize), {}};
  call.require(
      params.width > 0 && params.rows.capacity * params.width / kRunLength <= kMaxSmallIndex, x,
      " must hold 1 to 2^35 values, got shape ", call[x].shape);
  params.out = codes;
  params.quantizer.format = FormatId::kFp8Token;
  params.quantizer.num_blocks = 1;
  params.quantizer.scales = {.data = static_cast<uint8_t*>(scales), .row_stride = sizeof(float)};
  return params;
}

}  // namespace pf
