// The formula's elementary functions on the CPU, from polynomials and one division.
#pragma once

#include "cpu/lanes.h"

namespace tanhexp::cpu {

template <class Vector>
TANHEXP_INLINE Vector zero_where_zero(const Vector& condition, const Vector& value) {
  return (condition != Vector(0)) & value;
}

#ifdef CPU_CAPABILITY_AVX512
// at::vec would turn the mask into a vector first.
TANHEXP_INLINE at::vec::Vectorized<float> zero_where_zero(const at::vec::Vectorized<float>& condition,
                                                          const at::vec::Vectorized<float>& value) {
  return _mm512_maskz_mov_ps(_mm512_cmp_ps_mask(condition, _mm512_setzero_ps(), _CMP_NEQ_UQ), value);
}
#endif

// kExpm1 is a Chebyshev fit of (expm1(r) - r) / r^2 on |r| <= ln(2)/2, highest power first.
// kLn2High ends in zeros, so that its product with n is exact even without fused multiply-add.
// At kLowest the power of two has an exponent field of 0, which makes exp() exactly 0.
template <class Real>
struct ExpConstants;

template <>
struct ExpConstants<float> {
  static constexpr float kLowest = -88.0f, kHighest = 88.37f;
  static constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  static constexpr float kExpm1[] = {0.00139262508f, 0.00836323288f, 0.0416665542f, 0.166665767f, 0.5f};
};

template <>
struct ExpConstants<double> {
  static constexpr double kLowest = -709.0, kHighest = 709.4;
  static constexpr double kLn2High = 6.93147180369123816490e-01, kLn2Low = 1.90821492927058770002e-10;
  static constexpr double kExpm1[] = {2.0914755325893202e-9,
                                      2.5105312729622102e-8,
                                      2.755727347871858e-7,
                                      2.7557255170000887e-6,
                                      2.4801587325677462e-5,
                                      1.9841269875002279e-4,
                                      1.3888888888883711e-3,
                                      8.3333333333260831e-3,
                                      4.166666666666667e-2,
                                      0.16666666666666671,
                                      0.5};
};

// The functions to full precision, through two exponentials.
template <class Real>
class PolynomialMath {
  using V = Lanes<Real>;
  using Vector = typename V::Vector;
  using Constants = ExpConstants<Real>;

 public:
  static TANHEXP_INLINE V fma(const V& a, const V& b, const V& c) {
    return V::map([](const auto&... v) { return at::vec::fmadd(v...); }, a, b, c);
  }

  static TANHEXP_INLINE V zero_where_zero(const V& condition, const V& value) {
    return V::map([](const auto&... v) { return cpu::zero_where_zero(v...); }, condition, value);
  }

  static TANHEXP_INLINE V bounded(const V& exponent) {
    return V::map([](const Vector& v) { return at::vec::clamp_max(v, Vector(Constants::kHighest)); },
                  bounded_below(exponent));
  }

  static TANHEXP_INLINE V exp(const V& exponent) {
    const auto [power, q] = split_exp</*kExactReduction=*/true>(exponent);
    return fma(power, q, power);
  }

  static TANHEXP_INLINE V exp_of_product(const V& alpha, const V& x) { return exp(bounded(alpha * x)); }

  static TANHEXP_INLINE V tanh(const V& z) {
    const auto [power, q] = split_exp_of_minus_twice(z);
    const V m = fma(power, q, power - 1);
    return (m / (V(-2) - m)) ^ (z & kSignBit);
  }

  // With E = exp(-2|z|) and m = E - 1: |t| = -m/(2 + m) and s = 4E/(2 + m)^2, neither of which cancels.
  static TANHEXP_INLINE void tanh_and_sech2(const V& z, V& t, V& s) {
    const auto [power, q] = split_exp_of_minus_twice(z);
    const V m = fma(power, q, power - 1);
    const V reciprocal = V(1) / (V(-2) - m), twice = reciprocal + reciprocal;
    t = (m * reciprocal) ^ (z & kSignBit);
    s = fma(power, q, power) * (twice * twice);
  }

 protected:
  static constexpr Real kSignBit = -0.0;

  struct Split {
    V power, q;
  };

  // clamp_min and clamp_max keep a NaN.
  static TANHEXP_INLINE V bounded_below(const V& exponent) {
    return V::map([](const Vector& v) { return at::vec::clamp_min(v, Vector(Constants::kLowest)); },
                  exponent);
  }

  template <int kTerms>
  static TANHEXP_INLINE V horner(const Real (&coefficients)[kTerms], const V& r) {
    V sum = coefficients[0];
    TANHEXP_UNROLL
    for (int i = 1; i < kTerms; ++i) sum = fma(sum, r, coefficients[i]);
    return sum;
  }

  // exp(v) = power * (1 + q), with power = 2^n.
  template <bool kExactReduction, class Coefficients = decltype(Constants::kExpm1)>
  static TANHEXP_INLINE Split split_exp(const V& v, const Coefficients& expm1 = Constants::kExpm1) {
    using Integer = at::vec::int_same_size_t<Real>;
    constexpr int kMantissaBits = std::numeric_limits<Real>::digits - 1;
    // Adding this number rounds to an integer, and leaves n's exponent field in the low bits.
    constexpr Real kRounder =
        Real(3) * (1LL << (kMantissaBits - 1)) + std::numeric_limits<Real>::max_exponent - 1;
    const V rounded = fma(v, Real(M_LOG2E), kRounder), n = rounded - kRounder;
    const V r = kExactReduction ? fma(n, -Constants::kLn2Low, fma(n, -Constants::kLn2High, v))
                                : fma(n, Real(-M_LN2), v);
    const auto to_exponent_field = [](const Vector& bits) {
      return at::vec::cast<Real>(at::vec::cast<Integer>(bits) << at::vec::Vectorized<Integer>(kMantissaBits));
    };
    return {V::map(to_exponent_field, rounded), fma(horner(expm1, r), r * r, r)};
  }

  // z's own rounding outweighs that of a one-step reduction.
  static TANHEXP_INLINE Split split_exp_of_minus_twice(const V& z) {
    return split_exp</*kExactReduction=*/false>(bounded_below((z + z) | kSignBit));
  }
};

}  // namespace tanhexp::cpu
