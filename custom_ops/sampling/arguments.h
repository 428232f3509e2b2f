// Reads the arguments that the sampling ops share.
#pragma once

#include "binding/checks.h"
#include "sampling/sampling.h"

namespace pf {

// The op's first input as [B, V] scores.
Scores read_scores(const Call& call, const Array& input, bool are_probs);

// An option from the input `name` if present, else from the attribute `name_scalar` if the op has
// one, else `fallback`. A tensor is [N] or [N, 1], and may be a server's buffer with N > B.
RealOption real_option(const Call& call, const Scores& scores, std::string_view name,
                       float fallback = 0);
IntegerOption integer_option(const Call& call, const Scores& scores, std::string_view name,
                             int64_t fallback = 0);

// [N, L] ids with N >= B, or [L] ids for every row.
IdLists id_lists(const Call& call, const Scores& scores, const Array& ids);

void read_bitmask(const Call& call, Scores& scores);

// Takes a seed from Paddle's generator if any row may need one.
void read_seeds(Call& call, DrawParams& params, bool minus_one_in_tensor_is_unseeded);

// The scratch for edits alone, and for edits and tile summaries.
void reserve_edits(Call& call, Scores& scores);
void reserve_scratch(Call& call, Scores& scores, bool raw_summaries = false);

}  // namespace pf
