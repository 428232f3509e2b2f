#include "sampling/cpu/score_loader.h"

#include <algorithm>
#include <utility>

#include "common/cpu_convert.h"
#include "sampling/core/request_step.h"

namespace pf {

void ScoreLoader::load(int64_t row, bool raw, float* values) {
  const Shards& shards = scores_.shards;
  const int run = shards ? shards.width.value() : scores_.vocab;
  for (int first = 0; first < scores_.vocab; first += run) {
    cpu::widen(scores_.data, scores_.dtype, row * scores_.row_stride + shards.offset_of(first),
               min(run, scores_.vocab - first), values + first);
  }
  if (raw) return;
  scores_.requests ? apply_request(row, values) : apply_edits(row, values);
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

void ScoreLoader::apply_request(int64_t row, float* values) {
  const RequestBatch& batch = *scores_.requests;
  const RequestTable& table = batch.table;
  const Slot slot = scores_.slots[row];
  const RequestAt own = batch.at(slot.request, slot.position);
  if (!own.has_edits()) return;

  // The drafts before this position count as generated.
  std::vector<uint32_t>& drafts = mentioned_;
  drafts.clear();
  for (uint32_t position = 0; own.header.penalizes && position < own.position; ++position) {
    const int64_t draft = batch.drafts.at(own.request, position);
    if (0 <= draft && draft < scores_.vocab) drafts.push_back(draft);
  }
  std::sort(drafts.begin(), drafts.end());
  drafts.push_back(IdLists::kNoId);

  auto next_draft = drafts.begin();
  for (uint32_t word = 0; word < table.code_words(); ++word) {
    uint32_t codes = table.codes(own.state)[word], token = word * TokenCode::kPerWord;
    const uint32_t end = min<uint32_t>(token + TokenCode::kPerWord, scores_.vocab);
    for (; token < end && (codes || *next_draft < end); ++token, codes >>= TokenCode::kBits) {
      Edit edit = table.decode(own.state, token, codes & TokenCode::kLookUp, values[token]);
      for (; *next_draft == token; ++next_draft) edit += kGeneratedOnce;
      values[token] = own.apply(values[token], edit);
    }
  }
  for (int word = 0; word < own.header.num_bad_words; ++word) {
    const int token = own.completion_of(word, batch.drafts);
    if (token >= 0) values[token] = -kInfinity;
  }
}

}  // namespace pf
