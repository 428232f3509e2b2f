// What the quantising ops share: a format, and the layout of its scales.
#pragma once

#include "activation/gating.h"
#include "quant/quantize.h"
#include "quant/scale_specs.h"

namespace pf {

struct Scheme {
  FormatId id;
  ScaleLayout layout;
  int column_step = 4;            // DeepGEMM wants each column to start on 16 bytes
  bool shows_spare_rows = false;  // in the shape
  bool is_transposed = false;     // columns come as the rows of a contiguous tensor

  Format format() const { return format_of(id); }

  // DeepGEMM takes exponent bytes four to an int32.
  bool packs_words() const {
    return (format().block == 128 && format().scale_bytes() == 1) ||
           (format().scaling == Scaling::kPower && layout == ScaleLayout::kColumnMajor);
  }
};

// From `format` and `scale_layout`.
Scheme read_scheme(const Arguments& args);
void read_global_scale(const Call& call, const Rows& rows, Quantizer& quantizer);

// No activation.
Gating read_identity(const Arguments& args);

// The codes and the scales.
OutputSpecs describe_quantized(const Arguments& args, const Gating& gating, const Scheme& scheme);

// With no outputs yet.
QuantizeParams read_quantize(const Call& call, const Gating& gating, const Scheme& scheme);

void place_scales(const Scheme& scheme, const OutputSpec& spec, void* data, QuantizeParams& params);

// Allocates the outputs.
void launch_quantize(Call& call, const Gating& gating, const Scheme& scheme, QuantizeParams params);

}  // namespace pf
