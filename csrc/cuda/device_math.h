// The formula's elementary functions on the GPU, one scalar per lane.
#pragma once

#include <cmath>

#include "cuda/platform.h"

namespace tanhexp::cuda {

// The halves use the special-function unit's approximations. Its tanh is 1e-5 off, which a result
// rounded to half precision cannot show, but a float32 sum can.
enum class Precision { kHalf, kSummedHalves, kFull };

template <class Real, Precision kPrecision>
struct DeviceMath {
  static constexpr bool kSingle = sizeof(Real) == 4;
  static constexpr float kLog2E = 1.44269504f;

  static TANHEXP_INLINE Real fma(Real a, Real b, Real c) { return std::fma(a, b, c); }

  static TANHEXP_INLINE Real zero_where_zero(Real condition, Real value) {
    return condition == 0 ? 0 : value;
  }

  static TANHEXP_INLINE Real bounded(Real exponent) {
    return clamp_keeping_nan<Real>(exponent, kSingle ? -110.0 : -750.0, kSingle ? 88.7 : 709.7);
  }

  static TANHEXP_INLINE Real exp(Real exponent) {
    if constexpr (kPrecision != Precision::kFull) return approximate_exp2(exponent * kLog2E);
    return std::exp(exponent);
  }

  static TANHEXP_INLINE Real tanh(Real z) {
    if constexpr (kPrecision == Precision::kHalf) return approximate_tanh(z);
    return std::tanh(z);
  }

  // s = 4E/(1 + E)^2 with E = exp(-2|z|), because 1 - t*t cancels near saturation.
  static TANHEXP_INLINE void tanh_and_sech2(Real z, Real& t, Real& s) {
    const Real e = kSingle ? approximate_exp2(std::fabs(z) * (-2 * kLog2E)) : std::exp(-2 * std::fabs(z));
    if constexpr (kPrecision == Precision::kSummedHalves) {
      const float twice_reciprocal = approximate_reciprocal(fma(e, 0.5f, 0.5f)), rest = e * twice_reciprocal;
      // 1 - rest cancels near 0, where two terms of the series are enough.
      t = std::fabs(z) < 0.06f ? fma(z * z, z * (-1.0f / 3), z) : std::copysign(1 - rest, z);
      s = rest * twice_reciprocal;
    } else {
      t = tanh(z);
      const Real twice_reciprocal = 1 + std::fabs(t);
      s = e * (twice_reciprocal * twice_reciprocal);
    }
  }
};

}  // namespace tanhexp::cuda
