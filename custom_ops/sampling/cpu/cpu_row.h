// One row on the CPU, with the interface that rules.h and accept_row.h describe. A thread reuses
// one for all its rows.
#pragma once

#include <vector>

#include "sampling/core/accept_row.h"
#include "sampling/cpu/score_loader.h"

namespace pf {

class CpuRow {
 public:
  static constexpr bool kSorted = false;

  explicit CpuRow(const Scores& scores);

  void move_to(int64_t row) {
    row_ = row;
    is_loaded_ = false;
  }

  bool is_leader() const { return true; }
  const Weights& weights() const { return weights_; }
  void seed(const Random& random) { random_ = random; }
  Bits128 bits(int index) const { return random_(index); }
  float best_score() const { return best_score_; }
  const float* values() const { return values_.data(); }

  void open(Scale scale, bool raw);
  Key best();
  Key key_of(uint32_t token) const { return make_key(values_[token], token); }
  Key last_from(Key cut);
  int count_from(Key cut) const;
  Mass moment_from(Key cut) const;
  Key kth_best(int k, Key bottom);
  Mass least_mass_of_best(int) const { return 0; }
  Boundary boundary(Mass limit);
  Mass narrow(Key cut);
  bool mass_is_under(Key cut, Mass limit, Key dropped) const;
  Key draw(int index) const;
  int draw_residual(const Residual& residual, Reals probs);

  template <class T>
  T broadcast(const T& value) const {
    return value;
  }

  template <class Finish>
  auto within_best(int, Finish finish) {
    return finish(*this);
  }

  template <class Finish, class Result>
  bool within_few(int, Finish, Result&) {
    return false;
  }

  template <class Finish>
  auto specialized(Finish finish) {
    return finish(*this);
  }

  template <class Emit>
  void for_best(int count, Emit emit, int skipped = 0) {
    sort_best(count);
    for (int rank = skipped; rank < count; ++rank) emit(rank, keys_[rank]);
  }

  template <class Visit>
  void for_range(int first, int last, Visit visit) const {
    for_each_spread(first, last, 1, visit);
  }

  // Opens the row, and sums all of it.
  RowSums sums(Scale scale, bool raw) {
    open(scale, raw);
    return {weights_, narrow(kKeepAll), moment_from(kKeepAll)};
  }

 private:
  float weight_from(Key cut, int tile) const;
  template <class Amount, class Add>
  void sum_tiles_from(Key cut, Amount amount, Add add) const;
  void collect(Key cut);
  void collect_best(int k, Key bottom);
  void sort_best(int count);

  const Scores& scores_;
  ScoreLoader loader_;
  int64_t row_ = 0;
  bool is_loaded_ = false;
  std::vector<float> values_;  // padded to whole tiles
  std::vector<TileSummary> tiles_;
  std::vector<Key> keys_;
  Scale scale_{};
  Weights weights_{};
  float best_score_ = 0;
  Random random_{};
  Key cut_ = kKeepAll;
};

}  // namespace pf
