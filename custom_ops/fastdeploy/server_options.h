// Reads FastDeploy's buffers, under the names that its penalty op gives them.
#pragma once

#include "fastdeploy/packed_rows.h"
#include "sampling/ops/readers.h"

namespace pf {

// What a bad word, or an EOS that comes too soon, scores.
constexpr float kLowestLogit = -1e10f;

Edits read_server_edits(const Call& call, const Scores& scores);

// The same with the meaning of a speculative step, which penalises neither prompt nor drafts.
Edits read_speculative_edits(const Call& call, const Scores& scores);

// From `row_map` and `max_seq_len`.
RowMap read_row_map(const Call& call, int64_t num_rows, int64_t num_requests);

}  // namespace pf
