// The formula's elementary functions on the GPU, one scalar per lane.
#pragma once

#include <cmath>

#include "cuda/platform.h"

namespace tanhexp::cuda {

// kApproximate uses the special-function unit alone, which is within half an ulp of the halves.
template <class Real, bool kApproximate>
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
    if constexpr (kApproximate) return approximate_exp2(exponent * kLog2E);
    return std::exp(exponent);
  }

  static TANHEXP_INLINE Real tanh(Real z) {
    if constexpr (kApproximate) return approximate_tanh(z);
    return std::tanh(z);
  }

  // s = 4E/(1 + E)^2 with E = exp(-2|z|), because 1 - t*t cancels near saturation.
  static TANHEXP_INLINE void tanh_and_sech2(Real z, Real& t, Real& s) {
    t = tanh(z);
#if TUNE_S == 1
    if constexpr (kApproximate) {
      s = fma(-t, t, 1);
      return;
    }
#endif
    // 2/(1 + E) is 1 + |t|.
    const Real sum = 1 + std::fabs(t);
    if constexpr (kSingle) {
      s = approximate_exp2(std::fabs(z) * (-2 * kLog2E)) * (sum * sum);
    } else {
      s = std::exp(-2 * std::fabs(z)) * (sum * sum);
    }
  }
};

}  // namespace tanhexp::cuda
