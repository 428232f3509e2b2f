// Reads the options of `sample`, which `sampling_probs` and `verify` share.
#pragma once

#include "sampling/core/verify.h"
#include "sampling/ops/readers.h"

namespace pf {

// All that changes a token's score: `vocab_size`, the edits and the bitmask.
void read_changes(const Call& call, Scores& scores);

Filters read_filters(const Call& call, const Scores& scores);

// The filters, the seeds and what to report. The changes must have been read.
ScratchNeeds read_draw_options(const Call& call, DrawParams& params);

// A report is an op's last four outputs, if it is asked for. `tokens` is the shape of its ids.
void describe_report(const Arguments& args, const Shape& tokens, OutputSpecs& specs);
void point_report_at(const std::vector<Array>& outputs, DrawParams& params);

// Parts of `read_draw_options`.
Nucleus read_nucleus(const Call& call);
void read_report(const Call& call, DrawParams& params);

// FastDeploy's form of the report: ids, logprobs and ranks, with the token itself in column 0.
void describe_table(const Arguments& args, int64_t rows, DType dtype, OutputSpecs& specs);
void point_table_at(const Array* table, DrawParams& params);

// Adds the scratch.
void launch_verify(Call& call, VerifyParams& params, ScratchNeeds needs);

}  // namespace pf
