// Cheaper elementary functions for float16 and bfloat16, whose rounding is far coarser than their error.
#pragma once

#include "cpu/polynomial_math.h"

namespace tanhexp::cpu {

class HalfMath : public PolynomialMath<float> {
  using V = Lanes<float>;
  using Vector = V::Vector;

 public:
#ifdef CPU_CAPABILITY_AVX512
  // Within 3e-6. These instructions overflow and underflow rightly, so the exponent needs no bounds.
  static TANHEXP_INLINE V exp(const V& exponent) {
    static constexpr float kExp2[] = {0.0134268475f, 0.052242212f, 0.2412803277f, 0.6930448293f, 1};
    const V power = exponent * float(M_LOG2E);
    const auto above_floor = [](const Vector& v) { return _mm512_reduce_ps(v, _MM_FROUND_TO_NEG_INF); };
    const auto scale = [](const Vector& v, const Vector& n) { return _mm512_scalef_ps(v, n); };
    return V::map(scale, horner(kExp2, V::map(above_floor, power)), power);
  }

  static TANHEXP_INLINE V exp_of_product(const V& alpha, const V& x) { return exp(alpha * x); }
#else
  // Within 3e-5.
  static TANHEXP_INLINE V exp(const V& exponent) {
    static constexpr float kExpm1[] = {0.0417922373f, 0.167420495f, 0.5f};
    const auto [power, q] = split_exp</*kExactReduction=*/false>(exponent, kExpm1);
    return fma(power, q, power);
  }

  static TANHEXP_INLINE V exp_of_product(const V& alpha, const V& x) { return exp(bounded(alpha * x)); }
#endif

  // A minimax rational function on [-7, 7], within 3e-6. At the ends the function is just past 1, so s is
  // exactly 0.
  static TANHEXP_INLINE V tanh(const V& z) {
    static constexpr float kAbove[] = {3.9958690e-6f, 2.2930903e-3f, 0.12322069f, 1.00000027f};
    static constexpr float kBelow[] = {1.4398429e-4f, 2.1151607e-2f, 0.45654613f, 1};
    const V held = V::map([](const Vector& v) { return at::vec::clamp(v, Vector(-7), Vector(7)); }, z);
    const V square = held * held;
    return held * horner(kAbove, square) / horner(kBelow, square);
  }

  static TANHEXP_INLINE void tanh_and_sech2(const V& z, V& t, V& s) {
    t = tanh(z);
    s = V::map(
        [](const Vector& v) { return at::vec::clamp_min(at::vec::fnmadd(v, v, Vector(1)), Vector(0)); }, t);
  }
};

}  // namespace tanhexp::cpu
