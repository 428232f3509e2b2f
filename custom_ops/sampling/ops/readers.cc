#include "sampling/ops/readers.h"

#include "binding/call.h"

namespace pf {
namespace {

// In a graph, a number that depends on the inputs comes as a tensor with no axes.
Array option_tensor(const Call& call, const Scores& scores, std::string_view name) {
  if (call[name].shape.rank() == 0) return call.repeated(name, scores.num_requests);
  return per_row_tensor(call, scores.num_requests, name);
}

}  // namespace

Scores as_scores(const Call& call, const Array& input) {
  require_float(call, input);
  call.require(0 < input.shape[-1] && input.shape[-1] <= kMaxVocab,
               "the vocabulary must hold 1 to ", kMaxVocab, " tokens, got ", input.name,
               " of shape ", input.shape);
  const int64_t rows = input.shape.leading().numel();
  const int width = input.shape[-1];
  return {.data = input.data,
          .dtype = input.dtype,
          .num_rows = rows,
          .num_requests = rows,
          .row_stride = input.row_stride,
          .width = width,
          .vocab = width};
}

Scores read_logits(const Call& call, std::string_view name) {
  const Array& input = call.rows(name);
  require_float(call, input);
  require_rank(call, input, 2);
  return as_scores(call, input);
}

Scores read_probs(const Call& call, std::string_view name) {
  Scores scores = read_logits(call, name);
  scores.are_probs = true;
  return scores;
}

const Array& per_row_tensor(const Call& call, int64_t num_rows, std::string_view name) {
  const Array& x = call[name];
  call.require(!x || (is_column(x.shape) && x.shape[0] >= num_rows), name,
               " must have shape [N] or [N, 1] with N >= ", num_rows, ", got ", x.shape);
  return x;
}

Reals per_row_reals(const Call& call, const Scores& scores, std::string_view name) {
  return reals(call, per_row_tensor(call, scores.num_requests, name));
}

Integers per_row_integers(const Call& call, const Scores& scores, std::string_view name) {
  return integers(call, per_row_tensor(call, scores.num_requests, name));
}

RealOption real_option(const Call& call, const Scores& scores, std::string_view name,
                       float fallback) {
  if (call.is_tensor(name)) return {reals(call, option_tensor(call, scores, name)), fallback};
  if (!call.is_number(name)) call.refuse_kind(name, "a number or a tensor");
  return {.scalar = call.real(name, fallback)};
}

IntegerOption integer_option(const Call& call, const Scores& scores, std::string_view name,
                             int64_t fallback) {
  if (call.is_tensor(name)) return {integers(call, option_tensor(call, scores, name)), fallback};
  if (!call.is_number(name)) call.refuse_kind(name, "an integer or a tensor");
  return {.scalar = call.integer(name, fallback)};
}

IntegerOption seed_option(const Call& call, const Scores& scores, std::string_view name,
                          int64_t fallback) {
  if (!call.is_number(name)) return integer_option(call, scores, name, fallback);
  return {.scalar = call.wrapped(name, fallback)};
}

IdLists id_lists(const Call& call, const Scores& scores, const Array& ids) {
  if (!ids) return {};
  const bool shared = ids.shape.rank() == 1;
  call.require(shared || (ids.shape.rank() == 2 && ids.shape[0] >= scores.num_requests), ids.name,
               " must have shape [L], or [N, L] with N >= ", scores.num_requests, ", got ",
               ids.shape);
  call.require(ids.shape[-1] <= kMaxListWidth, ids.name, " may hold ", kMaxListWidth,
               " ids a row, got shape ", ids.shape);
  return {.ids = integers(call, ids),
          .row_stride = shared ? 0 : ids.row_stride,
          .width = static_cast<int>(ids.shape[-1])};
}

Bitmask read_bitmask(const Call& call, int width, int64_t num_rows, int64_t rows_each) {
  const Array& mask = call["token_bitmask"];
  if (!mask) return {};
  require_dtype(call, mask, DType::kInt32);
  const bool is_by_request = mask.shape.rank() == 3 && mask.shape[1] == rows_each;
  call.require(
      (mask.shape.rank() == 2 || is_by_request) && mask.shape.leading().numel() >= num_rows &&
          0 < mask.shape[-1] && mask.shape[-1] <= kMaxVocab,
      "token_bitmask must have shape [N, words] with N >= ", num_rows, ", got ", mask.shape);

  // A mask may be made for a padded vocabulary, but a word for each token is a mistake.
  const int64_t words = mask.shape[-1], needed = ceil_div(width, 32);
  call.require_since(3, words <= needed || (words < width && words <= max<int64_t>(2 * needed, 8)),
                     "token_bitmask must hold a bit for each token, so ", needed,
                     " words a row for ", width, " tokens, got shape ", mask.shape);
  return {.words = mask.as<uint32_t>(), .words_per_row = static_cast<int>(mask.shape[-1])};
}

bool provide_fresh_seed(const Call& call, Seeds& seeds) {
  if (!seeds.seed.rows) seeds.minus_one_is_unseeded = seeds.seed.scalar == -1;
  if (!seeds.minus_one_is_unseeded) return false;
  seeds.fresh = call.fresh_seed();
  return call.is_capturing();
}

void reserve_scratch(Call& call, Scores& scores, ScratchNeeds needs) {
  if (!call.runs_kernels()) return;
  reserve_scratch(call, [&](ScratchLayout& layout) { lay_out_scratch(scores, needs, layout); });
}

}  // namespace pf
