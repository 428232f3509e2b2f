// The kernels that come before, after or in place of the one that draws.
#pragma once

#include "common/launch.cuh"
#include "sampling/core/verify.h"

namespace pf {

// Whether a row is just its input, which lets kernels leave out most of their loader.
inline bool is_plain(const Scores& scores) {
  return !scores.scratch.is_edited && !scores.bitmask && !scores.shards;
}

inline bool needs_general_row(const Scores& scores) {
  return scores.scratch.tile_states || scores.shards;
}

// Whether blocks of so many tiles would still be several for each SM.
inline bool fills_card_with_tiles(const Scores& scores, int tiles_per_block) {
  return scores.num_rows * scores.num_tiles() >= int64_t{4} * runtime::sm_count() * tiles_per_block;
}

// Does nothing unless the scratch has a place for edits.
void list_edits(const Scores& scores, Stream stream);

// Lists the edits and writes the summaries.
void scan_tiles(const Scores& scores, const RealOption& temperature, Stream stream);

// Its form for the rows of a Sampler.
void scan_requests(const Scores& scores, Stream stream);

// Returns false, having done nothing, unless the call is a plain argmax that suits that kernel.
bool draw_greedily(const DrawParams& params, Stream stream);

// The same for a batch so large that it pays to take the positions in turn, and to leave the rows
// behind a refused draft unread.
bool draw_greedily_by_position(const VerifyParams& params, Stream stream);

// Follows the scan, if the rows are plain logits and the call has no filter.
bool is_unfiltered(const DrawParams& params);
void draw_unfiltered(const DrawParams& params, int threads, Stream stream);

// The scan, each row's token by its draft's probability, and the report.
void accept_rows(const VerifyParams& params, Stream stream);

// All that is asked for besides the tokens: logprobs, and then these two. It follows the scan if
// the tokens are given, and else the draw.
void report_rows(const DrawParams& params, Stream stream);
void find_kept(const DrawParams& params, Stream stream);
void sum_entropies(const DrawParams& params, Stream stream);

}  // namespace pf
