// The CPU's lane type: several at::vec vectors that move in step. The formula is one long chain of
// dependent operations, so a single vector would leave most of the core waiting.
#pragma once

#include <ATen/cpu/vec/functional.h>

#include "geometry.h"

namespace tanhexp::cpu {

template <class Half>
TANHEXP_INLINE at::vec::Vectorized<Half> narrowed(const at::vec::Vectorized<float>& first,
                                                  const at::vec::Vectorized<float>& second) {
  return at::vec::convert_from_float<Half>(first, second);
}

#ifdef CPU_CAPABILITY_AVX512
// Rounds to nearest even, as at::vec does, in half as many instructions.
template <>
TANHEXP_INLINE at::vec::Vectorized<at::BFloat16> narrowed(const at::vec::Vectorized<float>& first,
                                                          const at::vec::Vectorized<float>& second) {
  const auto rounded = [](__m512 value) {
    const __m512i bits = _mm512_castps_si512(value);
    // A NaN is left as it is, since rounding could carry out of its payload. Arithmetic has made the NaN
    // quiet.
    const __mmask16 is_number = _mm512_cmp_ps_mask(value, value, _CMP_ORD_Q);
    const __mmask16 is_odd = _mm512_test_epi32_mask(bits, _mm512_set1_epi32(0x10000));
    const __m512i half_ulp =
        _mm512_mask_blend_epi32(is_odd, _mm512_set1_epi32(0x7fff), _mm512_set1_epi32(0x8000));
    return _mm512_mask_add_epi32(bits, is_number, bits, half_ulp);
  };
  const __m512i upper_halves =
      _mm512_set_epi16(63, 61, 59, 57, 55, 53, 51, 49, 47, 45, 43, 41, 39, 37, 35, 33, 31, 29, 27, 25, 23, 21,
                       19, 17, 15, 13, 11, 9, 7, 5, 3, 1);
  return _mm512_permutex2var_epi16(rounded(first), upper_halves, rounded(second));
}
#endif

template <class Real>
struct Lanes {
  using Vector = at::vec::Vectorized<Real>;
  static constexpr int kVectors = sizeof(Vector) == 64 ? 4 : 8;
  static constexpr int kSize = kVectors * Vector::size();

  Vector vectors[kVectors];

  Lanes() = default;
  // The implicit copies would go through memory in pieces, which stalls the loads that follow.
  TANHEXP_INLINE Lanes(const Lanes& other) { *this = other; }
  TANHEXP_INLINE Lanes& operator=(const Lanes& other) {
    TANHEXP_UNROLL
    for (int i = 0; i < kVectors; ++i) vectors[i] = other.vectors[i];
    return *this;
  }

  TANHEXP_INLINE Lanes(Real value) {
    TANHEXP_UNROLL
    for (Vector& vector : vectors) vector = Vector(value);
  }

  static TANHEXP_INLINE Lanes load(const Real* from) {
    Lanes result;
    TANHEXP_UNROLL
    for (int i = 0; i < kVectors; ++i) result.vectors[i] = Vector::loadu(from + i * Vector::size());
    return result;
  }

  TANHEXP_INLINE void store(Real* to) const {
    TANHEXP_UNROLL
    for (int i = 0; i < kVectors; ++i) vectors[i].store(to + i * Vector::size());
  }

  // A vector of halves holds two vectors of floats.
  template <class Half>
  static TANHEXP_INLINE Lanes load(const Half* from) {
    Lanes result;
    TANHEXP_UNROLL
    for (int i = 0; i < kVectors; i += 2) {
      const auto halves = at::vec::Vectorized<Half>::loadu(from + i * Vector::size());
      std::tie(result.vectors[i], result.vectors[i + 1]) = at::vec::convert_to_float<Half>(halves);
    }
    return result;
  }

  template <class Half>
  TANHEXP_INLINE void store(Half* to) const {
    TANHEXP_UNROLL
    for (int i = 0; i < kVectors; i += 2) {
      narrowed<Half>(vectors[i], vectors[i + 1]).store(to + i * Vector::size());
    }
  }

  template <class Function, class... Arguments>
  static TANHEXP_INLINE Lanes map(const Function& function, const Arguments&... arguments) {
    Lanes result;
    TANHEXP_UNROLL
    for (int i = 0; i < kVectors; ++i) result.vectors[i] = function(arguments.vectors[i]...);
    return result;
  }

  friend TANHEXP_INLINE Lanes operator+(const Lanes& a, const Lanes& b) { return map(std::plus(), a, b); }
  friend TANHEXP_INLINE Lanes operator-(const Lanes& a, const Lanes& b) { return map(std::minus(), a, b); }
  friend TANHEXP_INLINE Lanes operator*(const Lanes& a, const Lanes& b) {
    return map(std::multiplies(), a, b);
  }
  friend TANHEXP_INLINE Lanes operator/(const Lanes& a, const Lanes& b) { return map(std::divides(), a, b); }
  friend TANHEXP_INLINE Lanes operator&(const Lanes& a, const Lanes& b) { return map(std::bit_and(), a, b); }
  friend TANHEXP_INLINE Lanes operator|(const Lanes& a, const Lanes& b) { return map(std::bit_or(), a, b); }
  friend TANHEXP_INLINE Lanes operator^(const Lanes& a, const Lanes& b) { return map(std::bit_xor(), a, b); }
};

}  // namespace tanhexp::cpu
