// Philox4x32-10 (Salmon et al., 2011): random bits as a pure function of a key and a counter.
#pragma once

#include "common/platform.cuh"

namespace pf {

struct Bits128 {
  uint64_t low, high;
};

// Rolled up, it takes a tenth of the room in the instruction cache.
template <int kUnrolled = 10>
PF_HD Bits128 philox(uint64_t key, Bits128 counter) {
  uint32_t k0 = key, k1 = key >> 32;
  uint32_t c0 = counter.low, c1 = counter.low >> 32, c2 = counter.high, c3 = counter.high >> 32;
  PF_UNROLL_BY(kUnrolled)
  for (int round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * c0, second = uint64_t{0xCD9E8D57} * c2;
    c0 = static_cast<uint32_t>(second >> 32) ^ c1 ^ k0;
    c2 = static_cast<uint32_t>(first >> 32) ^ c3 ^ k1;
    c1 = second;
    c3 = first;
    k0 += 0x9E3779B9;
    k1 += 0xBB67AE85;
  }
  return {uint64_t{c1} << 32 | c0, uint64_t{c3} << 32 | c2};
}

}  // namespace pf
