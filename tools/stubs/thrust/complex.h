// Paddle's headers name thrust::complex in a HIP build, and Debian has no rocThrust.
// These declarations let `make check-hip` parse them. Nothing of ours calls them.
#pragma once

namespace thrust {

template <class T>
struct complex {
  template <class... Parts>
  complex(const Parts&...);
  T real() const;
  T imag() const;
  complex& operator+=(const complex&);
  complex& operator-=(const complex&);
  complex& operator*=(const complex&);
  complex& operator/=(const complex&);
};

#define PF_DECLARE(name)            \
  template <class T, class... Rest> \
  complex<T> name(const complex<T>&, const Rest&...);

PF_DECLARE(pow)
PF_DECLARE(sqrt)
PF_DECLARE(sin)
PF_DECLARE(cos)
PF_DECLARE(tan)
PF_DECLARE(sinh)
PF_DECLARE(cosh)
PF_DECLARE(tanh)
PF_DECLARE(asin)
PF_DECLARE(acos)
PF_DECLARE(atan)
PF_DECLARE(asinh)
PF_DECLARE(acosh)
PF_DECLARE(atanh)
PF_DECLARE(exp)
PF_DECLARE(log)
PF_DECLARE(conj)
#undef PF_DECLARE

template <class T>
T abs(const complex<T>&);
template <class T>
T arg(const complex<T>&);

}  // namespace thrust
