// The gate functions and their derivatives. g is the gate value and u the value it scales.
#pragma once

#include "common/dtype.h"

namespace pf {

enum class Activation : int {
  kSwiglu,              // u * g * sigmoid(beta * g)
  kSwigluClamped,       // the same with g and u limited, and a bias added to u
  kSwigluClampedLogit,  // the same with only beta * g limited
  kSwigluClampedAfter,  // the same with g * sigmoid(beta * g) and u limited, and that bias
  kSitu,                // the same with a soft cap on the factor g and on u, and that bias
  kGeglu,               // u * gelu(g)
  kGegluTanh,           // the same with gelu's tanh approximation
  kGlu,                 // g * sigmoid(u): here the second half is the gate
  kRelu,                // u * max(g, 0), only where each step is rounded
  kIdentity,            // g, for quantisation alone
};

struct GateGradient {
  float d_g, d_u;
};

// From e^-|z|, so that neither the sigmoid nor its slope overflows or cancels.
struct Sigmoid {
  float value, slope;

  PF_HD static Sigmoid at(float z) {
    const float small = exp(-fabsf(z));
    const float upper = 1.0f / FloatDivisor(1.0f + small), lower = small * upper;
    return {z < 0 ? lower : upper, upper * lower};
  }
};

// Unlike clamp, this keeps NaN.
PF_HD float limited(float x, float limit) {
#if PF_PTX >= 860
  return ptx::smaller_magnitude(x, limit);
#else
  return fabsf(x) > limit ? copysignf(limit, x) : x;
#endif
}

// cap * tanh(x / cap). The default is no cap, which leaves a finite x.
struct SoftCap {
  static constexpr float kFlat = 9;  // from here on, tanh rounds to 1

  float inverse = 0, reach = kInfinity;

  static SoftCap of(float cap) { return {1 / cap, kFlat * cap}; }

  // tanh(z) / z is a ratio of polynomials, fitted to 4e-7 of it. That keeps its precision near 0,
  // and costs less than a form with an exponential that does.
  struct Fraction {
    float above, below;
  };

  PF_HD Fraction fraction(float x) const {
    x = limited(x, reach);
    const float z = x * inverse, s = z * z;
    return {
        x * ((((1.34198277e-8f * s + 2.06612667e-5f) * s + 0.00349899632f) * s + 0.133839805f) * s +
             1),
        (((7.80473173e-7f * s + 3.29103878e-4f) * s + 0.0258902073f) * s + 0.46717302f) * s + 1};
  }

  PF_HD float value(float x) const {
    const auto [above, below] = fraction(x);
    return above * reciprocal(below);
  }

  PF_HD float slope(float x) const { return 4 * Sigmoid::at(2 * (inverse * x)).slope; }
};

struct Gate {
  Activation activation = Activation::kSwiglu;
  float beta = 1.0f, limit = kInfinity, up_bias = 0.0f;
  SoftCap gate_cap, up_cap;

  // The order of operations is FastDeploy's, so that results match its kernel bit for bit.
  template <Activation kKind>
  PF_HD float forward(float g, float u) const {
    if constexpr (kKind == Activation::kGeglu) return u * (g * normal_cdf(g, bell(g)));
    if constexpr (kKind == Activation::kSwigluClamped) {
      g = g > limit ? limit : g;
      u = limited(u) + up_bias;
    }
    if constexpr (kKind == Activation::kSwigluClampedAfter) {
      const float gated = forward<Activation::kSwiglu>(g, 1);
      return (gated > limit ? limit : gated) * (limited(u) + up_bias);
    }
    if constexpr (kKind == Activation::kSitu) {
      const auto [above, below] = gate_cap.fraction(g);
      return above * reciprocal(below * exp_fast(-beta * g) + below) * (up_cap.value(u) + up_bias);
    }
    if constexpr (kKind == Activation::kGlu) return g / FloatDivisor(1.0f + exp(-u));
    return u * g / FloatDivisor(1.0f + exp(-logit<kKind>(g)));
  }

  template <Activation kKind>
  PF_HD float ungated(float g) const {
    return kKind == Activation::kRelu ? (g > 0 ? g : 0.0f) : forward<kKind>(g, 1);
  }

  // A value exactly at a limit still gets its gradient.
  template <Activation kKind>
  PF_HD GateGradient backward(float g, float u, float d_out) const {
    if constexpr (kKind == Activation::kSwigluClamped) {
      const GateGradient inside =
          backward<Activation::kSwiglu>(g > limit ? limit : g, limited(u) + up_bias, d_out);
      return {g > limit ? 0.0f : inside.d_g, fabsf(u) > limit ? 0.0f : inside.d_u};
    } else if constexpr (kKind == Activation::kSwigluClampedAfter) {
      const GateGradient unit = backward<Activation::kSwiglu>(g, limited(u) + up_bias, 1);
      const bool is_limited = unit.d_u > limit;
      return {is_limited ? 0.0f : d_out * unit.d_g,
              fabsf(u) > limit ? 0.0f : d_out * (is_limited ? limit : unit.d_u)};
    } else if constexpr (kKind == Activation::kSitu) {
      const auto [sigmoid, slope] = Sigmoid::at(beta * g);
      const float capped = gate_cap.value(g), up = up_cap.value(u) + up_bias;
      return {d_out * up * (gate_cap.slope(g) * sigmoid + capped * slope * beta),
              d_out * (capped * sigmoid) * up_cap.slope(u)};
    } else if constexpr (kKind == Activation::kGeglu) {
      const float cdf = normal_cdf(g, bell(g)), density = 0.398942280f * bell(g);
      return {d_out * u * (cdf + g * density), d_out * (g * cdf)};
    } else {
      const auto [sigmoid, slope] = Sigmoid::at(kKind == Activation::kGlu ? u : logit<kKind>(g));
      if constexpr (kKind == Activation::kGlu) return {d_out * sigmoid, d_out * g * slope};
      const float through_logit = slope == 0 ? 0.0f : g * slope * logit_slope<kKind>(g);
      return {d_out * u * (sigmoid + through_logit), d_out * (g * sigmoid)};
    }
  }

 private:
  // (1 + tanh(t)) / 2 is sigmoid(2t), which keeps its precision where tanh nears -1.
  static constexpr float kTanhScale = 2 * 0.7978845608f, kTanhCubic = 0.044715f;

  PF_HD static float bell(float x) { return exp(-0.5f * x * x); }

  // The tail is the bell curve times a smooth factor, fitted to 4e-7 of its value. That shares the
  // exponential with the density, and vectorises where erfc does not.
  PF_HD static float normal_cdf(float x, float bell) {
    const float t = reciprocal(1.0f + 0.3f * fabsf(x));
    float factor = 0.00491593359f;
    factor = factor * t + 0.0132868057f;
    factor = factor * t - 0.114111014f;
    factor = factor * t + 0.160699114f;
    factor = factor * t - 0.0246470347f;
    factor = factor * t + 0.117239289f;
    factor = factor * t + 0.102551036f;
    factor = factor * t + 0.120418847f;
    factor = factor * t + 0.119647071f;
    const float tail = bell * (factor * t);
    return x < 0 ? tail : 1.0f - tail;
  }

  PF_HD float limited(float x) const { return pf::limited(x, limit); }

  template <Activation kKind>
  PF_HD float logit(float g) const {
    if constexpr (kKind == Activation::kGegluTanh) return kTanhScale * g * (1 + kTanhCubic * g * g);
    if constexpr (kKind == Activation::kSwigluClampedLogit) return limited(beta * g);
    return beta * g;
  }

  template <Activation kKind>
  PF_HD float logit_slope(float g) const {
    if constexpr (kKind == Activation::kGegluTanh) return kTanhScale * (1 + 3 * kTanhCubic * g * g);
    if constexpr (kKind == Activation::kSwigluClampedLogit)
      return fabsf(beta * g) > limit ? 0.0f : beta;
    return beta;
  }
};

template <class Visit>
PF_HD void dispatch_gate(Activation activation, Visit visit) {
  dispatch_among<Activation::kSwiglu, Activation::kGlu, Activation::kSwigluClamped,
                 Activation::kSwigluClampedLogit, Activation::kGeglu, Activation::kGegluTanh,
                 Activation::kSwigluClampedAfter, Activation::kSitu>(activation, visit);
}

// Those that the options of SwiGLU can name.
template <class Visit>
PF_HD void dispatch_swiglu(Activation activation, Visit visit) {
  dispatch_among<Activation::kSwiglu, Activation::kSwigluClamped, Activation::kSwigluClampedAfter,
                 Activation::kSitu>(activation, visit);
}

template <class Visit>
PF_HD void dispatch_ungated(Activation activation, Visit visit) {
  dispatch_among<Activation::kSwiglu, Activation::kGeglu, Activation::kRelu>(activation, visit);
}

}  // namespace pf
