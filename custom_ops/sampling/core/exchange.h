// Under tensor parallelism each rank draws a run of the rows. Their results travel as one packet of
// 64-bit words a rank: the tokens, their flags, and then each row's reports.
#pragma once

#include "sampling/core/params.h"

namespace pf {

// Runs that differ by at most one row.
struct RowShares {
  uint32_t num_rows = 0, num_ranks = 1;

  PF_HD uint32_t first(uint32_t rank) const { return uint64_t{rank} * num_rows / num_ranks; }
  PF_HD uint32_t size(uint32_t rank) const { return first(rank + 1) - first(rank); }
  PF_HD uint32_t most() const { return ceil_div(num_rows, num_ranks); }
};

// The results of all rows, and where they lie in a packet.
struct Results {
  DrawParams draw;
  RowShares shares;

  PF_HD int logprob_words() const { return draw.reports() ? 2 + 2 * draw.num_top : 0; }
  PF_HD int kept_words() const { return draw.kept ? 2 + draw.kept.width : 0; }
  PF_HD int report_words() const { return logprob_words() + kept_words() + !!draw.entropy; }
  PF_HD int64_t packet_words() const { return int64_t{shares.most()} * (2 + report_words()); }

  PF_HD bool* flags_in(int64_t* packet) const {
    return reinterpret_cast<bool*>(packet + shares.most());
  }
  PF_HD int64_t* reports_in(int64_t* packet, int64_t row) const {
    return packet + 2 * shares.most() + row * report_words();
  }

  // Calls `visit` with the integer or the float that a word of the row's reports stands for, unless
  // the row has no reports.
  template <class Visit>
  PF_HD void with_report(uint32_t row, int word, Visit visit) const {
    const Slot slot = draw.scores.slots[row];
    if (!slot) return;
    const int64_t index = slot.index, top = index * draw.top_stride;
    if (word < logprob_words()) {
      if (word == 0) return visit(draw.ranks[index]);
      if (word == 1) return visit(static_cast<float*>(draw.values.data)[index * draw.token_stride]);
      if (word % 2) return visit(static_cast<float*>(draw.top_values.data)[top + word / 2 - 1]);
      return visit(draw.top_ids[top + word / 2 - 1]);
    }
    word -= logprob_words();
    if (word == kept_words()) return visit(draw.entropy[index]);
    if (word == 0) return visit(draw.kept.counts[index]);
    if (word == 1) return visit(draw.kept.log_masses[index]);
    visit(draw.kept.ids[index * draw.kept.width + word - 2]);
  }
};

// Adds the reports to this rank's packet, into which the draw wrote its tokens and flags.
struct PackReportsParams {
  Results results;
  uint32_t rank = 0;
  int64_t* packet = nullptr;

  int64_t count() const { return int64_t{results.shares.size(rank)} * results.report_words(); }

  PF_HD void write(int64_t index) const {
    const int64_t row = index / results.report_words(), word = index % results.report_words();
    results.with_report(results.shares.first(rank) + row, word, [&](const auto& value) {
      *reinterpret_cast<std::decay_t<decltype(value)>*>(results.reports_in(packet, row) + word) =
          value;
    });
  }
};

struct UnpackResultsParams {
  Results results;
  int64_t* packets = nullptr;  // of all ranks

  int64_t count() const { return int64_t{results.shares.num_rows} * (1 + results.report_words()); }

  PF_HD void write(int64_t index) const {
    const DrawParams& draw = results.draw;
    const RowShares& shares = results.shares;
    const int64_t row = index / (1 + results.report_words());
    const int word = index - row * (1 + results.report_words()) - 1;
    const uint32_t rank = ((row + 1) * shares.num_ranks - 1) / shares.num_rows;
    const uint32_t own_row = row - shares.first(rank);
    int64_t* packet = packets + rank * results.packet_words();
    if (word >= 0) {
      return results.with_report(row, word, [&](auto& value) {
        value = *reinterpret_cast<std::decay_t<decltype(value)>*>(
            results.reports_in(packet, own_row) + word);
      });
    }
    const int64_t token = packet[own_row];
    const bool valid = *reinterpret_cast<const uint8_t*>(results.flags_in(packet) + own_row);
    draw.token_ids[row] = token;
    if (draw.valid) draw.valid[row] = valid;
    if (draw.reported_ids) draw.reported_ids[row * draw.token_stride] = token;
  }
};

// Copies rows into one piece each, where their shards are too odd to be read in place.
struct JoinShardsParams {
  Scores scores;
  void* out = nullptr;

  int64_t count() const { return scores.num_rows * scores.width; }

  PF_HD void write(int64_t index) const {
    const int64_t from =
        index / scores.width * scores.row_stride + scores.shards.offset_of(index % scores.width);
    if (scores.dtype == DType::kFloat) {
      static_cast<uint32_t*>(out)[index] = static_cast<const uint32_t*>(scores.data)[from];
    } else {
      static_cast<uint16_t*>(out)[index] = static_cast<const uint16_t*>(scores.data)[from];
    }
  }
};

void run_gpu(const PackReportsParams& params, Stream stream);
void run_gpu(const UnpackResultsParams& params, Stream stream);
void run_gpu(const JoinShardsParams& params, Stream stream);
inline void run_cpu(const PackReportsParams& params) { write_each_on_cpu(params); }
inline void run_cpu(const UnpackResultsParams& params) { write_each_on_cpu(params); }
inline void run_cpu(const JoinShardsParams& params) { write_each_on_cpu(params); }

}  // namespace pf
