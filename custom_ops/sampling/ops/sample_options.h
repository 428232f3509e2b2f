// Reads the options of `sample`, which `sampling_probs` and `verify` share.
#pragma once

#include "sampling/ops/readers.h"

namespace pf {

// `eos_ids` or `stop_ids`.
IdLists read_end_ids(const Call& call, const Scores& scores, std::string_view name);

// All that changes a token's score: `vocab_size`, the edits and the bitmask.
void read_changes(const Call& call, Scores& scores);

Filters read_filters(const Call& call, const Scores& scores);

// The filters, the seeds and what to report. The changes must have been read. Returns as
// `provide_fresh_seed` does.
bool read_draw_options(const Call& call, DrawParams& params);

// Refuses options that would silently do nothing, or harm. Inference calls it, so that a graph
// fails as it is built.
void check_draw_options(const Arguments& args);

struct PenaltyNames {
  Name repetition, frequency, presence;
};

// Parts of those.
void read_vocab_size(const Call& call, Scores& scores);
void read_penalty_strengths(const Call& call, const Scores& scores, Edits& edits,
                            const PenaltyNames& names);
void read_row_bitmask(const Call& call, Scores& scores);
RealOption read_temperature(const Call& call, const Scores& scores);
Nucleus read_nucleus(const Call& call);

}  // namespace pf
