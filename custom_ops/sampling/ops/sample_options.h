// Reads the options of `sample`, which `sampling_probs` and `verify` share.
#pragma once

#include "sampling/core/verify.h"
#include "sampling/ops/readers.h"

namespace pf {

// `eos_ids` or `stop_ids`.
IdLists read_end_ids(const Call& call, const Scores& scores, std::string_view name);

// All that changes a token's score: `vocab_size`, the edits and the bitmask.
void read_changes(const Call& call, Scores& scores);

Filters read_filters(const Call& call, const Scores& scores);

// The filters, the seeds and what to report. The changes must have been read.
ScratchNeeds read_draw_options(const Call& call, DrawParams& params);

// Refuses options that would silently do nothing, or harm. Inference calls it, so that a graph
// fails as it is built.
void check_draw_options(const Arguments& args);

// A report is an op's last four outputs, if it is asked for. `tokens` is the shape of its ids.
void describe_report(const Arguments& args, const Shape& tokens, OutputSpecs& specs);
void point_report_at(const std::vector<Array>& outputs, DrawParams& params);

// Parts of `read_draw_options`.
Nucleus read_nucleus(const Call& call);
void read_report(const Call& call, DrawParams& params);

// Adds the scratch, and draws the token of every row into it.
void draw_positions(Call& call, VerifyParams& params, ScratchNeeds needs);

}  // namespace pf
