// Divides a row's tiles into slices of consecutive tiles, one for each block.
#pragma once

#include "common/math.h"

namespace pf {

struct TileRange {
  int first, last;
};

struct Slicing {
  uint32_t count = 0, tiles_each = 0;

  static Slicing into_at_most(int64_t count, int num_tiles) {
    const uint32_t tiles_each = ceil_div(num_tiles, count);
    return {ceil_div<uint32_t>(num_tiles, tiles_each), tiles_each};
  }

  // Empty from `count` on.
  PF_DEVICE TileRange range(uint32_t index, int num_tiles) const {
    const int first = index * tiles_each;
    return {first, min<int>(first + tiles_each, num_tiles)};
  }
};

}  // namespace pf
