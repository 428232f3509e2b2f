// What the draw ops report besides their tokens: logprobs, the kept sets and the entropy. Their
// outputs come in that order, and one that is not asked for takes no place.
#pragma once

#include "sampling/ops/readers.h"

namespace pf {

// The changes and the filters must have been read.
void read_reports(const Call& call, DrawParams& params);

// `tokens` is the shape of the op's ids.
void describe_logprobs(const Arguments& args, const Shape& tokens, OutputSpecs& specs);
void describe_kept_and_entropy(const Arguments& args, const Shape& tokens, OutputSpecs& specs);

// Each takes its outputs from `next` on. The first returns where the second's begin.
const Array* point_logprobs_at(const Array* next, DrawParams& params);
void point_kept_and_entropy_at(const Call& call, const Array* next, DrawParams& params);

}  // namespace pf
