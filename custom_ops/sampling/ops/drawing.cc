#include "sampling/ops/drawing.h"

#include "binding/call.h"
#include "sampling/core/exchange.h"

namespace pf {
namespace {

class OwnRows {
 public:
  // Fetches this rank's rows, and narrows `draw` to them.
  OwnRows(Call& call, DrawParams& draw) : call_(call), draw_(draw) {
    Scores& scores = draw.scores;
    const Array& shards = call["shards"];
    if (!shards) return;
    const int64_t num_held = shards.shape[1], width = shards.shape[2];
    const bool holds_all = num_held == scores.num_rows;
    shares_ = {static_cast<uint32_t>(scores.num_rows), static_cast<uint32_t>(shards.shape[0])};
    if ((is_shared_ = call.has("packet"))) narrow(call.integer("rank"));
    call.require(holds_all || num_held == scores.num_rows, "shards must hold ", scores.num_rows,
                 " rows, got shape ", shards.shape);

    const int64_t skipped = holds_all ? scores.slots.first_row : 0;
    scores.data = shards.as<char>() + skipped * width * size_of(scores.dtype);
    scores.row_stride = width;
    scores.shards = {SmallDivisor(width), max<int64_t>(num_held - 1, 0) * width};
    call.call_back("exchange_logits");
    if (scores.shards && width % Shards::kMultiple) join();
  }

  // `params` holds the draw, which afterwards has every row's results.
  template <class Params>
  void draw(const Params& params) {
    if (!is_shared_) return call_.launch(params);
    Results results{draw_, shares_};
    results.draw.scores.num_rows = shares_.num_rows;
    results.draw.scores.slots.first_row = 0;
    const Array &packet = call_["packet"], &packets = call_["packets"];
    require_shape(call_, packet, {results.packet_words()});
    require_shape(call_, packets, {shares_.num_ranks * results.packet_words()});

    draw_.token_ids = packet.as<int64_t>();
    draw_.valid = results.flags_in(draw_.token_ids);
    call_.launch(params);
    call_.launch(PackReportsParams{results, rank_, packet.as<int64_t>()});
    call_.call_back("exchange_results");
    call_.launch(UnpackResultsParams{results, packets.as<int64_t>()});
    draw_ = results.draw;
  }

 private:
  void narrow(uint32_t rank) {
    Scores& scores = draw_.scores;
    rank_ = rank;
    scores.num_rows = shares_.size(rank);
    scores.slots.first_row = shares_.first(rank);
    scores.bitmask.words += int64_t{shares_.first(rank)} * scores.bitmask.words_per_row;
  }

  void join() {
    Scores& scores = draw_.scores;
    const JoinShardsParams join{
        scores, call_.scratch<char>(scores.num_rows * scores.width * size_of(scores.dtype))};
    call_.launch(join);
    scores.data = join.out;
    scores.row_stride = scores.width;
    scores.shards = {};
  }

  Call& call_;
  DrawParams& draw_;
  RowShares shares_;
  uint32_t rank_ = 0;
  bool is_shared_ = false;  // or else every rank draws every row
};

}  // namespace

void read_shards(const Call& call, Scores& scores) {
  const Array& shards = call["shards"];
  if (!shards) return;
  for (const char* name : {"rank", "packet", "packets", "exchange_logits", "exchange_results"})
    call.has(name);  // they are used only after the check that all arguments were read
  require_dtype(call, shards, scores.dtype);
  require_shape(call, shards, {shards.shape[0], shards.shape[1], scores.width});
  call.require(shards.shape[0] * scores.width <= kMaxVocab, "the vocabulary may hold ", kMaxVocab,
               " tokens, got ", scores.width, " on each of ", shards.shape[0], " ranks");
  scores.width = scores.vocab = shards.shape[0] * scores.width;
}

void draw_rows(Call& call, DrawParams& params, ScratchNeeds needs) {
  OwnRows own(call, params);
  reserve_scratch(call, params.scores, needs);
  own.draw(params);
}

void draw_positions(Call& call, VerifyParams& params, ScratchNeeds needs,
                    const std::function<void(ScratchLayout&)>& lay_out_more) {
  DrawParams& draw = params.draw;
  Scores& scores = draw.scores;
  params.num_rows = scores.num_rows;
  OwnRows own(call, draw);
  reserve_scratch(call, [&](ScratchLayout& layout) {
    layout.carve(draw.token_ids, true, params.num_rows);
    layout.carve(draw.valid, true, params.num_rows);
    layout.carve(params.row_slots, bool{params.row_starts}, params.num_rows);
    if (call.runs_kernels()) lay_out_scratch(scores, needs, layout);
    if (lay_out_more) lay_out_more(layout);
  });
  scores.slots.of_rows = params.row_slots;
  own.draw(params);
}

}  // namespace pf
