// Draws the rows of a call: all of them, or under tensor parallelism this rank's share.
//
// The op then has these arguments, which paddle_fused/_vocab_shards.py describes: the tensors
// `shards`, `packet` and `packets`, the number `rank`, and the methods `exchange_logits` and
// `exchange_results`.
#pragma once

#include <functional>

#include "sampling/core/verify.h"
#include "sampling/ops/readers.h"

namespace pf {

// With `shards`, the logits are one rank's part of the rows, and `scores` becomes as wide as all.
void read_shards(const Call& call, Scores& scores);

// These add the scratch. Every argument must have been read.
void draw_rows(Call& call, DrawParams& params, ScratchNeeds needs);

// The token of every row goes to the scratch, as does whatever `lay_out_more` asks for.
void draw_positions(Call& call, VerifyParams& params, ScratchNeeds needs,
                    const std::function<void(ScratchLayout&)>& lay_out_more = nullptr);

}  // namespace pf
