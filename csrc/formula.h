// TanhExp and its derivatives, for any lane type V: one CUDA scalar, or several CPU vectors.
//
//   p = alpha*x    u = exp(p)    t = tanh(u + a)    s = sech^2(u + a)
//   f = x*t    df/dx = t + p*u*s    df/dalpha = x^2*u*s    df/da = x*s
//
// With primes for derivatives in p, the n-th derivative of f in x is
//
//   D(n) = alpha^(n-1) * H(n)    H(n) = n*t^(n-1) + p*t^(n)
//   t' = u*s    t'' = 2*t'*b    t''' = t'*(1 + 6*u*c)    b = 1/2 - t*u    c = (2/3 - s)*u - t
//
// and its derivative in a has s in place of t, with s' = -2*t*t' and s'' = t'*(4*t + 6*c).
//
// Math supplies the elementary functions. Math::bounded() holds an exponent between where exp() is
// exactly 0 and where exp() is still finite, so that u*s is 0 in both tails and never inf * 0.
#pragma once

#include <type_traits>

#include "geometry.h"

namespace tanhexp {

constexpr int kHighestOrder = 3;

// x*t, but 0 at x = -inf, where t is 0.
template <class Math, class V>
TANHEXP_INLINE V product_or_limit(const V& x, const V& t) {
  return Math::zero_where_zero(t, x * t);
}

template <class V>
struct Backpropagated {
  V f, dx;
};

// Returns D(n) and the gradient of x, and if kLearns adds those of alpha and a to sums[0] and sums[1].
// weigh(v) is v times the gradient of D(n). That gradient comes between the two factors of x^2, which
// may keep their product in range.
template <int kOrder, bool kLearns, class Math, class V, class Weigh>
TANHEXP_INLINE Backpropagated<V> backpropagate(const V& x, const V& alpha, const V& a, const Weigh& weigh,
                                               V* sums) {
  static_assert(kOrder < kHighestOrder);
  const V p = Math::bounded(alpha * x), u = Math::exp(p);
  V t, s;
  Math::tanh_and_sech2(u + a, t, s);
  if constexpr (kOrder == 0 && kLearns && std::is_floating_point_v<V>) {
    // All three gradients hold s, so weighing s first saves a multiplication. The CPU's vectors cannot
    // do so, since the CPU would flush a subnormal u*s to zero before x^2 makes the product normal.
    const V weighted_s = weigh(s), weighted_t1 = u * weighted_s;
    sums[0] = Math::fma(weighted_t1 * x, x, sums[0]);
    sums[1] = Math::fma(weighted_s, x, sums[1]);
    return {product_or_limit<Math>(x, t), Math::fma(p, weighted_t1, weigh(t))};
  } else if constexpr (kOrder == 0) {
    if constexpr (kLearns) {
      const V xs = x * s;
      sums[0] = Math::fma(weigh(xs * u), x, sums[0]);
      sums[1] = sums[1] + weigh(xs);
    }
    return {product_or_limit<Math>(x, t), weigh(Math::fma(p, u * s, t))};
  } else if constexpr (kOrder == 1) {
    V twice_s = s + s;  // A GPU may have a cheaper way.
    if constexpr (std::is_floating_point_v<V>) twice_s = Math::twice_sech2(u + a, t, s);
    // From this order on u*s comes first, since u*p or u*u would overflow where s is 0.
    const V twice_t1 = u * twice_s, twice_pt1 = p * twice_t1;
    const V weighted_h2 = weigh(Math::fma(twice_pt1, V(0.5) - t * u, twice_t1));
    if constexpr (kLearns) {
      sums[0] = Math::fma(weighted_h2, x, sums[0]);
      sums[1] = sums[1] + weigh(V(0.5) * twice_s - t * twice_pt1);
    }
    return {Math::fma(V(0.5), twice_pt1, t), alpha * weighted_h2};
  } else {
    const V t1 = u * s, pt1 = p * t1, b = V(0.5) - t * u, pt1_c = pt1 * ((V(2.0 / 3) - s) * u - t);
    const V half_h2 = Math::fma(pt1, b, t1), h2 = half_h2 + half_h2;
    const V h3 = Math::fma(V(6), Math::fma(pt1_c, u, t1 * b), pt1);
    if constexpr (kLearns) {
      sums[0] = sums[0] + weigh(Math::fma(p, h3, h2));
      sums[1] = Math::fma(alpha, weigh(Math::fma(V(6), pt1_c, V(4) * t * (pt1 - t1))), sums[1]);
    }
    return {alpha * h2, alpha * (alpha * weigh(h3))};
  }
}

struct Unweighted {
  template <class V>
  TANHEXP_INLINE V operator()(const V& v) const {
    return v;
  }
};

// D(n) alone.
template <int kOrder, class Math, class V>
TANHEXP_INLINE V value(const V& x, const V& alpha, const V& a) {
  if constexpr (kOrder == 0) {
    // u may be infinite here, since tanh(inf) is 1.
    return product_or_limit<Math>(x, Math::tanh(Math::exp_of_product(alpha, x) + a));
  } else {
    return backpropagate<kOrder - 1, false, Math, V>(x, alpha, a, Unweighted{}, nullptr).dx;
  }
}

}  // namespace tanhexp
