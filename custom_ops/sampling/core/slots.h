// Whose a row of logits is. In `sample` each row is a request. In `verify` a request has a slot for
// each of its drafts and one more, and a row fills at most one slot.
#pragma once

#include "common/math.h"

namespace pf {

constexpr uint32_t kNoSlot = ~0u;

struct Slot {
  uint32_t index;  // among the slots of all requests
  uint32_t request, position;

  PF_HD explicit operator bool() const { return index != kNoSlot; }
};

struct Slots {
  uint32_t per_request = 0;           // 0 where each row is a request
  const uint32_t* of_rows = nullptr;  // for packed rows; else row r fills slot r
  uint32_t first_row = 0;             // of the batch, where these rows are one rank's share of it

  // A row that fills none may read the options of request 0.
  PF_HD Slot operator[](uint32_t row) const {
    row += first_row;
    if (!per_request) return {row, row, 0};
    const uint32_t index = of_rows ? of_rows[row] : row;
    if (index == kNoSlot) return {kNoSlot, 0, 0};
    return {index, index / per_request, index % per_request};
  }
};

}  // namespace pf
