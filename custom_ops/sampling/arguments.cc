#include "sampling/arguments.h"

namespace pf {
namespace {

const Array& per_row_input(const Call& call, const Scores& scores, std::string_view name) {
  const Array& x = call[name];
  call.require(!x || (is_column(x.shape) && x.shape[0] >= scores.num_rows), name,
               " must have shape [N] or [N, 1] with N >= ", scores.num_rows, ", got ", x.shape);
  return x;
}

}  // namespace

Scores read_scores(const Call& call, const Array& input, bool are_probs) {
  require_float(call, input);
  require_rank(call, input, 2);
  call.require(0 < input.shape[1] && input.shape[1] <= kMaxVocab, "the vocabulary must hold 1 to ",
               kMaxVocab, " tokens, got ", input.name, " of shape ", input.shape);
  const int width = input.shape[1];
  return {input.data, input.dtype, input.shape[0], width, width, are_probs};
}

RealOption real_option(const Call& call, const Scores& scores, std::string_view name,
                       float fallback) {
  const Attribute* scalar = call.scalar_form(name);
  return {reals(call, per_row_input(call, scores, name)),
          scalar ? std::get<float>(*scalar) : fallback};
}

IntegerOption integer_option(const Call& call, const Scores& scores, std::string_view name,
                             int64_t fallback) {
  const Array& x = per_row_input(call, scores, name);
  const Attribute* scalar = call.scalar_form(name);
  const bool is_switch = x.dtype == DType::kBool && name.substr(name.size() - 3) == "_on";
  return {is_switch ? Integers{x.data, x.dtype} : integers(call, x),
          scalar ? std::get<int64_t>(*scalar) : fallback};
}

IdLists id_lists(const Call& call, const Scores& scores, const Array& ids) {
  if (!ids) return {};
  const bool shared = ids.shape.rank() == 1;
  call.require(shared || (ids.shape.rank() == 2 && ids.shape[0] >= scores.num_rows), ids.name,
               " must have shape [L], or [N, L] with N >= ", scores.num_rows, ", got ", ids.shape);
  call.require(ids.shape[-1] <= kMaxListWidth, ids.name, " may hold ", kMaxListWidth,
               " ids a row, got shape ", ids.shape);
  return {integers(call, ids), shared ? 0 : ids.shape[1], static_cast<int>(ids.shape[-1])};
}

void read_bitmask(const Call& call, Scores& scores) {
  const Array& mask = call["token_bitmask"];
  if (!mask) return;
  require_dtype(call, mask, DType::kInt32);
  call.require(mask.shape.rank() == 2 && mask.shape[0] >= scores.num_rows && 0 < mask.shape[1] &&
                   mask.shape[1] <= kMaxVocab,
               "token_bitmask must have shape [N, words] with N >= ", scores.num_rows, ", got ",
               mask.shape);
  scores.bitmask = mask.as<uint32_t>();
  scores.mask_words = mask.shape[1];
}

void read_seeds(Call& call, DrawParams& params, bool minus_one_in_tensor_is_unseeded) {
  Seeds& seeds = params.seeds;
  seeds.seed = integer_option(call, params.scores, "seed");
  seeds.offset = integer_option(call, params.scores, "offset");
  seeds.minus_one_is_unseeded =
      call["seed"] ? minus_one_in_tensor_is_unseeded : seeds.seed.scalar == -1;
  if (!seeds.minus_one_is_unseeded) return;
  seeds.fresh = call.fresh_seed();
  if (call.is_capturing()) params.scores.scratch.replay = call.scratch<uint64_t>(1);
}

void reserve_edits(Call& call, Scores& scores) {
  if (!call.runs_kernels() || !scores.edits.any()) return;
  SamplingScratch& scratch = scores.scratch;
  scratch.edit_capacity = min(scores.edits.num_slots(), scores.vocab);
  scratch.edit_starts = call.scratch<uint32_t>(scores.num_rows * (scores.num_tiles() + 1));
  scratch.edits = call.scratch<Edit>(scores.num_rows * scratch.edit_capacity);
  scratch.edited_scores = call.scratch<float>(scores.num_rows * scratch.edit_capacity);
  if (scores.edits.bias.width)
    scratch.bias_slots = call.scratch<uint32_t>(scores.num_rows * scratch.edit_capacity);
}

void reserve_scratch(Call& call, Scores& scores, bool raw_summaries) {
  if (!call.runs_kernels()) return;
  reserve_edits(call, scores);
  SamplingScratch& scratch = scores.scratch;
  const int64_t num_tiles = scores.num_rows * scores.num_tiles();
  scratch.summaries = call.scratch<TileSummary>(num_tiles);
  if (raw_summaries) scratch.raw_summaries = call.scratch<TileSummary>(num_tiles);
  if (scores.num_tiles() > kMaxSharedTiles) scratch.tile_lists = call.scratch<uint16_t>(num_tiles);
}

}  // namespace pf
