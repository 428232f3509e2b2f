// Reads what `verify` and a Sampler's step share: the rows of each request, and its drafts.
#pragma once

#include "sampling/core/verify.h"
#include "sampling/ops/readers.h"

namespace pf {

// `logits`, `row_starts` and `draft_ids`. Without drafts, each row is a request.
VerifyParams read_positions(const Call& call);

// The filters must have been read.
void read_draft_probs(const Call& call, VerifyParams& params);

// The ids, the lengths, the flags and then `more`, all for so many requests, and the reports.
OutputSpecs describe_positions(const Arguments& args, int64_t requests,
                               std::initializer_list<DType> more = {});

}  // namespace pf
