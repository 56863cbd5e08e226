// TanhExp and its derivatives, for any lane type V: one CUDA scalar, or several CPU vectors.
//
//   p = alpha*x    u = exp(p)    t = tanh(u + a)    s = sech^2(u + a)
//   f = x*t    df/dx = t + p*u*s    df/dalpha = x^2*u*s    df/da = x*s
//
// With primes for derivatives in p, the n-th derivative of f in x is
//
//   D(n) = alpha^(n-1) * H(n)    H(n) = n*t^(n-1) + p*t^(n)
//   t' = u*s    t'' = u*s*(1 - 2*t*u)    t''' = u*s*(1 - 6*t*u + (4 - 6*s)*u^2)
//
// and its derivative in a has s in place of t, with s' = -2*t*u*s and s'' = u*s*(-2*t + (4 - 6*s)*u).
//
// Math supplies the elementary functions. Its bounded() holds an exponent between where exp() is
// exactly 0 and where it is still finite, so that u*s is 0 in both tails and never inf * 0.
#pragma once

#include "geometry.h"

namespace tanhexp {

constexpr int kHighestOrder = 3;

// x*t, but 0 at x = -inf, where t is 0.
template <class Math, class V>
TANHEXP_INLINE V product_or_limit(const V& x, const V& t) {
  return Math::zero_where_zero(t, x * t);
}

// D(n) and its derivatives in x, alpha and a. The compiler drops those that go unused.
template <class V>
struct Derivatives {
  V f;
  V df_dx;
  // df/dalpha is the product of these two. The incoming gradient goes between, which may keep x^2 in range.
  V df_dalpha_first, df_dalpha_last;
  V df_da;
};

template <int kOrder, class Math, class V>
TANHEXP_INLINE Derivatives<V> derivatives(const V& x, const V& alpha, const V& a) {
  static_assert(kOrder < kHighestOrder);
  const V p = Math::bounded(alpha * x), u = Math::exp(p);
  V t, s;
  Math::tanh_and_sech2(u + a, t, s);
  const V t1 = u * s, h1 = Math::fma(p, t1, t);
  if constexpr (kOrder == 0) {
    const V xs = x * s;
    return {product_or_limit<Math>(x, t), h1, xs * u, x, xs};
  } else {
    // Each power of u is multiplied into s in turn, since u^2 alone would overflow where s is 0.
    const V s1 = V(-2) * t * t1, t2 = Math::fma(s1, u, t1), h2 = Math::fma(p, t2, t1 + t1);
    if constexpr (kOrder == 1) {
      return {h1, alpha * h2, h2, x, Math::fma(p, s1, s)};
    } else {
      const V s2 = Math::fma(Math::fma(V(-6), s, V(4)) * t1, u, s1);
      const V t3 = Math::fma(Math::fma(V(2), s1, s2), u, t1), h3 = Math::fma(p, t3, V(3) * t2);
      return {alpha * h2, alpha * (alpha * h3), Math::fma(p, h3, h2), V(1),
              alpha * Math::fma(p, s2, s1 + s1)};
    }
  }
}

// D(n) alone.
template <int kOrder, class Math, class V>
TANHEXP_INLINE V value(const V& x, const V& alpha, const V& a) {
  if constexpr (kOrder == 0) {
    // u may be infinite here, since tanh(inf) is 1.
    return product_or_limit<Math>(x, Math::tanh(Math::exp_of_product(alpha, x) + a));
  } else {
    return derivatives<kOrder - 1, Math>(x, alpha, a).df_dx;
  }
}

}  // namespace tanhexp
