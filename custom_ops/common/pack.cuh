// N values of type T held as 32-bit words, moved with the widest loads and stores.
#pragma once

#include <type_traits>

#include "common/views.h"

namespace pf {

template <class T>
constexpr int kVectorLength = kVectorBytes / sizeof(T);

template <class T, int N>
struct alignas(N * sizeof(T) < kVectorBytes ? N * sizeof(T) : kVectorBytes) Pack {
  using Element = T;
  static constexpr int kLength = N, kPerWord = 4 / sizeof(T), kBits = 8 * sizeof(T),
                       kWords = N / kPerWord;
  uint32_t words[kWords];

  PF_DEVICE static Pack load(const T* from) { return *reinterpret_cast<const Pack*>(from); }

  // From global memory, for a stream that would otherwise push all else out of L2, code included.
  PF_DEVICE static Pack load_once(const T* from) {
#if PF_PTX
    Pack pack;
    ptx::load_once(from, pack.words);
    return pack;
#else
    return load(from);
#endif
  }

  // The same from memory that has only half the alignment.
  PF_DEVICE static Pack load_halves(const T* from) {
    using Part = Pack<T, N / 2>;
    const Part halves[] = {Part::load_once(from), Part::load_once(from + N / 2)};
    Pack pack;
    PF_UNROLL
    for (int i = 0; i < kWords; ++i)
      pack.words[i] = halves[i / Part::kWords].words[i % Part::kWords];
    return pack;
  }

  // To global memory. Left to itself, nvcc splits some of these stores into four.
  PF_DEVICE void store(T* to) const {
#if PF_PTX
    if constexpr (kWords == 4) {
      ptx::store(to, words);
    } else
#endif
      *reinterpret_cast<Pack*>(to) = *this;
  }

  // The first `count` values, one at a time, and then `fill`.
  PF_DEVICE static Pack gather(const T* from, int count, T fill) {
    Pack pack{};
    PF_UNROLL
    for (int i = 0; i < N; ++i)
      pack.insert(i, i < count ? bit_cast<Bits>(from[i]) : bit_cast<Bits>(fill));
    return pack;
  }

  // The first `count` values, at any alignment, and then zeros.
  PF_DEVICE static Pack load_some(const T* from, int64_t count) {
    if (count >= N && is_aligned(from, alignof(Pack))) return load(from);
    return gather(from, static_cast<int>(clamp<int64_t>(count, 0, N)), T{});
  }

  PF_DEVICE void store_some(T* to, int64_t count) const {
    if (count >= N && is_aligned(to, alignof(Pack))) return store(to);
    const int valid = static_cast<int>(clamp<int64_t>(count, 0, N));
    PF_UNROLL
    for (int i = 0; i < N; ++i) {
      if (i < valid) to[i] = element(i);
    }
  }

  PF_DEVICE static Pack round(const float* values) {
    Pack pack;
    PF_UNROLL
    for (int i = 0; i < kWords; ++i) pack.words[i] = round_word(values + i * kPerWord);
    return pack;
  }

  PF_DEVICE static Pack all(float value) {
    float values[N];
    PF_UNROLL
    for (float& each : values) each = value;
    return round(values);
  }

  PF_DEVICE Pack or_zeros(bool keep) const {
    Pack pack;
    PF_UNROLL
    for (int i = 0; i < kWords; ++i) pack.words[i] = keep ? words[i] : 0;
    return pack;
  }

  // Its first `count` values, and then `fill`.
  PF_DEVICE Pack first_or(int count, T fill) const {
    Pack pack{};
    PF_UNROLL
    for (int i = 0; i < N; ++i) pack.insert(i, i < count ? bits(i) : bit_cast<Bits>(fill));
    return pack;
  }

  // Of the 2N values in `a` and then `b`, leaves the even ones in `a` and the odd ones in `b`.
  PF_DEVICE static void unzip(Pack& a, Pack& b) {
    const Pack both[] = {a, b};
    a = b = {};
    PF_UNROLL
    for (int i = 0; i < 2 * N; ++i) (i % 2 ? b : a).insert(i / 2, both[i / N].bits(i % N));
  }

  PF_DEVICE static void zip(Pack& a, Pack& b) {
    const Pack both[] = {a, b};
    a = b = {};
    PF_UNROLL
    for (int i = 0; i < 2 * N; ++i) (i < N ? a : b).insert(i % N, both[i % 2].bits(i / 2));
  }

  PF_DEVICE float operator[](int i) const {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return bit_cast<float>(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
    } else {
      return to_float(element(i));
    }
  }

  // As the bits of a float, which order as integers do, with NaN last.
  template <bool kOverlooksNan>
  PF_DEVICE uint32_t largest_magnitude() const {
#if PF_PTX >= 860
    if constexpr (kBits == 16) {
      const auto larger = ptx::larger_pair<std::is_same_v<T, Half>, kOverlooksNan>;
      uint32_t pair = 0;
      PF_UNROLL
      for (uint32_t word : words) pair = larger(pair, word);
      return bit_cast<uint32_t>(Pack<T, 2>{larger(pair, pair << 16)}[1]) & 0x7fffffff;
    }
#endif
    float number = 0;
    uint32_t any = 0;
    PF_UNROLL
    for (int i = 0; i < N; ++i) {
      number = max(fabsf((*this)[i]), number);
      any = max(bit_cast<uint32_t>((*this)[i]) & 0x7fffffff, any);
    }
    return kOverlooksNan ? bit_cast<uint32_t>(number) : any;
  }

  PF_DEVICE void widen(float* values) const {
    PF_UNROLL
    for (int i = 0; i < N; ++i) values[i] = (*this)[i];
  }

 private:
  using Bits =
      std::conditional_t<kBits == 32, uint32_t, std::conditional_t<kBits == 16, uint16_t, uint8_t>>;

  PF_DEVICE Bits bits(int i) const { return words[i / kPerWord] >> i % kPerWord * kBits; }
  PF_DEVICE T element(int i) const { return bit_cast<T>(bits(i)); }

  PF_DEVICE void insert(int i, Bits value) {
    words[i / kPerWord] |= uint32_t{value} << i % kPerWord * kBits;
  }

  PF_DEVICE static uint32_t round_word(const float* x) {
#if PF_PTX >= 800
    if constexpr (std::is_same_v<T, BFloat16>) return ptx::to_bfloat16_pair(x[0], x[1]);
    if constexpr (std::is_same_v<T, Half>) return ptx::to_half_pair(x[0], x[1]);
#endif
#if PF_PTX_FP8
    if constexpr (std::is_same_v<T, Fp8>) {
      return ptx::to_fp8_pair(x[0], x[1]) | ptx::to_fp8_pair(x[2], x[3]) << 16;
    }
#endif
    uint32_t word = 0;
    PF_UNROLL
    for (int i = 0; i < kPerWord; ++i) {
      word |= uint32_t{bit_cast<Bits>(from_float<T>(x[i]))} << i * kBits;
    }
    return word;
  }
};

template <class T>
using Vector = Pack<T, kVectorLength<T>>;

// Values on their way from memory, in fp32, fp16 or bf16. Nothing waits for them until they are
// visited, so several loads of unknown type can be in flight.
template <template <class> class Stored>
class AnyFloat {
 public:
  // `load(stored, T{})` fills a Stored<T>.
  template <class Load>
  PF_DEVICE void fill(DType dtype, Load load) {
    dispatch_float(dtype, [&](auto type) {
      Stored<decltype(type)> stored;
      load(stored, type);
      __builtin_memcpy(words_, &stored, sizeof stored);
    });
  }

  template <class Visit>
  PF_DEVICE void visit(DType dtype, Visit visit) const {
    dispatch_float(dtype, [&](auto type) {
      Stored<decltype(type)> stored;
      __builtin_memcpy(&stored, words_, sizeof stored);
      visit(stored);
    });
  }

 private:
  uint32_t words_[sizeof(Stored<float>) / 4];
};

// One value with the interface of a Pack, for data at any alignment.
template <class T>
struct Single {
  using Element = T;
  static constexpr int kLength = 1;
  T value;

  PF_DEVICE static Single load(const T* from) { return {*from}; }
  PF_DEVICE void store(T* to) const { *to = value; }
  PF_DEVICE static Single round(const float* values) { return {from_float<T>(*values)}; }
  PF_DEVICE static Single all(float value) { return round(&value); }
  PF_DEVICE Single or_zeros(bool keep) const { return {keep ? value : T{}}; }
  PF_DEVICE static void unzip(Single&, Single&) {}
  PF_DEVICE static void zip(Single&, Single&) {}
  PF_DEVICE float operator[](int) const { return to_float(value); }
};

}  // namespace pf
