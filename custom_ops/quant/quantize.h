// The parameters of the gated kernel with a quantising store.
#pragma once

#include "activation/gated.h"
#include "quant/quantizer.h"

namespace pf {

struct QuantizeParams : GatedParams {
  Quantizer quantizer;
};

void run_gpu(const QuantizeParams& params, Stream stream);
void run_cpu(const QuantizeParams& params);

}  // namespace pf
