// Updates of a word for code that both host and device run. Each returns the old value. Only on a
// device are they atomic: the CPU gives such a word to one thread.
#pragma once

#include "common/platform.cuh"

namespace pf {

#if PF_PTX || PF_AMDGCN
PF_DEVICE uint32_t fetch_add(uint32_t* word, uint32_t value) { return atomicAdd(word, value); }
PF_DEVICE uint32_t fetch_or(uint32_t* word, uint32_t bits) { return atomicOr(word, bits); }
PF_DEVICE uint32_t fetch_xor(uint32_t* word, uint32_t bits) { return atomicXor(word, bits); }
#else
PF_HD uint32_t fetch_add(uint32_t* word, uint32_t value) { return (*word += value) - value; }
PF_HD uint32_t fetch_xor(uint32_t* word, uint32_t bits) { return (*word ^= bits) ^ bits; }
PF_HD uint32_t fetch_or(uint32_t* word, uint32_t bits) {
  const uint32_t old = *word;
  *word = old | bits;
  return old;
}
#endif

}  // namespace pf
