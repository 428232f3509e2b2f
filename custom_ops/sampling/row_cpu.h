// One row on the CPU, with the interface that rules.h describes. A thread reuses one for all its
// rows.
#pragma once

#include <vector>

#include "sampling/rules.h"

namespace pf {

// Reads a row as fp32 and, unless `raw`, applies its edits and its bitmask.
void load_scores(const Scores& scores, int64_t row, bool raw, float* values);

class CpuRow {
 public:
  explicit CpuRow(const Scores& scores);

  void move_to(int64_t row) { row_ = row; }
  bool leads() const { return true; }
  const Weights& weights() const { return weights_; }
  Mass total() const { return total_; }
  float best_score() const { return best_score_; }
  const float* values() const { return values_.data(); }

  void open(Scale scale, bool raw);
  Key best();
  Key last_from(Key cut);
  int count_from(Key cut);
  Key kth_best(int k, Key bottom);
  Boundary boundary(Mass limit);
  Mass narrow(Key cut, const Question& question);
  Key draw(Bits128 bits) const;

  template <class Emit>
  void for_best(int count, Emit emit) {
    sort_best(count);
    for (int rank = 0; rank < count; ++rank) emit(rank, keys_[rank]);
  }

 private:
  void collect(Key cut);
  void collect_best(int k, Key bottom);
  void sort_best(int count);

  const Scores& scores_;
  int64_t row_ = 0;
  std::vector<float> values_;  // padded to whole tiles
  std::vector<TileSummary> tiles_;
  std::vector<Key> keys_;
  Scale scale_{};
  Weights weights_{};
  float best_score_ = 0;
  Mass total_ = 0;
  Key cut_ = kKeepAll;
};

}  // namespace pf
