// TanhExp and its derivatives, for any lane type V: one CUDA scalar, or several CPU vectors.
//
//   u = exp(alpha*x)    t = tanh(u + a)    s = sech^2(u + a)
//   f = x*t    df/dx = t + alpha*x*u*s    df/dalpha = x^2*u*s    df/da = x*s
//
// Math supplies the elementary functions. Its bounded() holds an exponent between where exp() is
// exactly 0 and where it is still finite, so that u*s is 0 in both tails and never inf * 0.
#pragma once

#include "geometry.h"

namespace tanhexp {

// x*t, but 0 at x = -inf, where t is 0.
template <class Math, class V>
TANHEXP_INLINE V product_or_limit(const V& x, const V& t) {
  return Math::zero_where_zero(t, x * t);
}

template <class Math, class V>
TANHEXP_INLINE V value(const V& x, const V& alpha, const V& a) {
  const V u = Math::exp(Math::bounded(alpha * x));
  return product_or_limit<Math>(x, Math::tanh(u + a));
}

template <class V>
struct Derivatives {
  V f;
  V df_dx;
  V df_dalpha_over_x;  // The last x comes after the incoming gradient, which may keep x^2 in range.
  V df_da;
};

template <class Math, class V>
TANHEXP_INLINE Derivatives<V> derivatives(const V& x, const V& alpha, const V& a) {
  const V exponent = Math::bounded(alpha * x);
  const V u = Math::exp(exponent);
  V t, s;
  Math::tanh_and_sech2(u + a, t, s);
  const V xs = x * s;
  return {product_or_limit<Math>(x, t), Math::fma(exponent, u * s, t), xs * u, xs};
}

}  // namespace tanhexp
