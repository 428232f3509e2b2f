#include "sampling/cpu/score_loader.h"

#include <utility>

#include "common/cpu_convert.h"

namespace pf {

void ScoreLoader::load(int64_t row, bool raw, float* values) {
  cpu::widen(scores_.data, scores_.dtype, row * scores_.row_stride, scores_.vocab, values);
  if (raw) return;
  apply_edits(row, values);
  for (int first = 0; scores_.bitmask && first < scores_.vocab; first += 32) {
    const uint32_t allowed = scores_.bitmask.word(row, first / 32);
    for (int i = 0; i < min(32, scores_.vocab - first); ++i) {
      values[first + i] = allowed >> i & 1 ? values[first + i] : -kInfinity;
    }
  }
}

void ScoreLoader::apply_edits(int64_t row, float* values) {
  const Edits& edits = scores_.edits;
  const Slot slot = scores_.slots[row];
  const RowEdits own = edits.of_row(slot, [&](int first, int last) {
    return edits.history.count(slot.request, scores_.vocab, first, last, 1);
  });

  mentioned_.clear();
  edits.for_each_mention(own, 0, 1, [&](uint32_t token, Edit kind, int position) {
    if (token >= static_cast<uint32_t>(scores_.vocab)) return;
    if (by_token_.empty()) by_token_.resize(scores_.vocab);
    Mentions& mentions = by_token_[token];
    if (!mentions.edit && !mentions.bias_end) mentioned_.push_back(token);
    mentions.edit = kind == kGeneratedOnce ? mentions.edit + kind : mentions.edit | kind;
    if (kind == kBiased) mentions.bias_end = position + 1;
  });
  for (const uint32_t token : mentioned_) {
    const Mentions mentions = std::exchange(by_token_[token], {});
    values[token] = edits.apply(own, values[token], mentions.edit, mentions.bias_end);
  }
}

}  // namespace pf
