// The CPU's lane type: several at::vec vectors that move in step. The formula is one long chain of
// dependent operations, so a single vector would leave most of the core waiting.
#pragma once

#include <ATen/cpu/vec/functional.h>

#include "geometry.h"

namespace tanhexp::cpu {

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
      at::vec::convert_from_float<Half>(vectors[i], vectors[i + 1]).store(to + i * Vector::size());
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
