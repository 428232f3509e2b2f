// Reads rows as fp32, with their edits and their bitmask. A thread reuses one for all its rows.
#pragma once

#include <vector>

#include "sampling/core/params.h"

namespace pf {

class ScoreLoader {
 public:
  explicit ScoreLoader(const Scores& scores) : scores_(scores) {}

  // A raw row is the input as it is.
  void load(int64_t row, bool raw, float* values);

 private:
  struct Mentions {
    Edit edit = 0;
    uint32_t bias_end = 0;
  };

  void apply_edits(int64_t row, float* values);
  void apply_request(int64_t row, float* values);

  const Scores& scores_;
  std::vector<Mentions> by_token_;  // empty until a row has an edit, and all zero between rows
  std::vector<uint32_t> mentioned_;
};

}  // namespace pf
