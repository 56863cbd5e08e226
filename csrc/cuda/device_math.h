// The formula's elementary functions on the GPU, one scalar per lane.
#pragma once

#include <cmath>
#include <limits>

#include "cuda/platform.h"

namespace tanhexp::cuda {

constexpr float kLog2E = 1.44269504f;

template <class Real>
struct ScalarMath {
  static TANHEXP_INLINE Real fma(Real a, Real b, Real c) { return std::fma(a, b, c); }

  static TANHEXP_INLINE Real zero_where_zero(Real condition, Real value) {
    return condition == 0 ? 0 : value;
  }
};

// For float32 and float64: CUDA's own exp and tanh.
template <class Real>
struct LibraryMath : ScalarMath<Real> {
  static constexpr bool kSingle = sizeof(Real) == 4;

  static TANHEXP_INLINE Real bounded(Real exponent) {
    return clamp_keeping_nan<Real>(exponent, kSingle ? -110.0 : -750.0, kSingle ? 88.7 : 709.7);
  }

  static TANHEXP_INLINE Real exp(Real exponent) { return std::exp(exponent); }
  static TANHEXP_INLINE Real exp_of_product(Real alpha, Real x) { return std::exp(alpha * x); }
  static TANHEXP_INLINE Real tanh(Real z) { return std::tanh(z); }

  // s = exp(-2|z|) * (1 + |t|)^2, because 1 - t*t cancels near saturation.
  static TANHEXP_INLINE void tanh_and_sech2(Real z, Real& t, Real& s) {
    const Real e = kSingle ? approximate_exp2(std::fabs(z) * (-2 * kLog2E)) : std::exp(-2 * std::fabs(z));
    t = tanh(z);
    const Real root = 1 + std::fabs(t);
    s = e * (root * root);
  }

  static TANHEXP_INLINE Real twice_sech2(Real, Real, Real s) { return s + s; }
};

// For float16 and bfloat16: the special-function unit's approximations. The unit's tanh is 1e-5 off, which a
// result rounded to 16 bits cannot show. kRelativeSech2 keeps s as accurate, relatively, where it is tiny.
template <bool kRelativeSech2>
struct ApproximateMath : ScalarMath<float> {
  // exp(-88.7) is below the normal range, so it is flushed to exactly 0.
  static TANHEXP_INLINE float bounded(float exponent) { return clamp_magnitude_keeping_nan(exponent, 88.7f); }

  static TANHEXP_INLINE float exp(float exponent) { return approximate_exp2(exponent * kLog2E); }

  // The compiler works out the factor once for each channel. Were the factor infinite, x = 0 would give NaN.
  static TANHEXP_INLINE float exp_of_product(float alpha, float x) {
    return approximate_exp2(clamp_magnitude_keeping_nan(alpha * kLog2E, std::numeric_limits<float>::max()) *
                            x);
  }

  static TANHEXP_INLINE float tanh(float z) { return approximate_tanh(z); }

  static TANHEXP_INLINE void tanh_and_sech2(float z, float& t, float& s) {
    t = tanh(z);
    if constexpr (kRelativeSech2) {
      const float e = exp(-std::fabs(z)), sech = fma(e, std::fabs(t), e);
      s = sech * sech;
    } else {
      s = fma(-t, t, 1);
    }
  }

  // Adding 1/2 to the exponent doubles the square, and is free: the addition joins the multiplication.
  static TANHEXP_INLINE float twice_sech2(float z, float t, float) {
    const float e = approximate_exp2(fma(std::fabs(z), -kLog2E, 0.5f)), root = fma(e, std::fabs(t), e);
    return root * root;
  }
};

}  // namespace tanhexp::cuda
