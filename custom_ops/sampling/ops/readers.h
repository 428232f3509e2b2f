// Reads the arguments that the sampling ops share.
#pragma once

#include "binding/checks.h"
#include "sampling/core/scratch.h"

namespace pf {

// The last axis is the vocabulary.
Scores as_scores(const Call& call, const Array& input);

// The matrix `name` as [B, V] scores, read where it lies.
Scores read_logits(const Call& call, std::string_view name);
Scores read_probs(const Call& call, std::string_view name);

// A tensor [N] or [N, 1], which may be a server's buffer with N > num_rows.
const Array& per_row_tensor(const Call& call, int64_t num_rows, std::string_view name);

// Such a tensor, or one number for all rows, which may be a tensor with no axes.
RealOption real_option(const Call& call, const Scores& scores, std::string_view name,
                       float fallback = 0);
IntegerOption integer_option(const Call& call, const Scores& scores, std::string_view name,
                             int64_t fallback = 0);

// Such a tensor, or None.
Reals per_row_reals(const Call& call, const Scores& scores, std::string_view name);
Integers per_row_integers(const Call& call, const Scores& scores, std::string_view name);

// [N, L] ids with N >= B, or [L] ids for every row.
IdLists id_lists(const Call& call, const Scores& scores, const Array& ids);

// `token_bitmask`, for at least `num_rows` rows of `width` tokens. With `rows_each`, it may be
// [N, rows_each, words].
Bitmask read_bitmask(const Call& call, int width, int64_t num_rows, int64_t rows_each = -1);

// A seed or an offset: a per-row tensor, or any integer.
IntegerOption seed_option(const Call& call, const Scores& scores, std::string_view name,
                          int64_t fallback);

// Takes a seed from Paddle's generator if any row may need one. Returns whether the call is being
// captured, so that each replay needs a number of its own.
bool provide_fresh_seed(const Call& call, Seeds& seeds);

// Calls `lay_out(layout)` to count the bytes, and again to point into them.
template <class LayOut>
void reserve_scratch(Call& call, LayOut lay_out) {
  ScratchLayout counted(nullptr);
  lay_out(counted);
  ScratchLayout layout(call.scratch<char>(counted.bytes()));
  lay_out(layout);
}

void reserve_scratch(Call& call, Scores& scores, ScratchNeeds needs);

}  // namespace pf
