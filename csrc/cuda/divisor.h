// Division by a number that the host knows. A GPU has no integer divider, so the host works out a
// reciprocal, and a thread multiplies by it.
#pragma once

#include "cuda/platform.h"

namespace tanhexp::cuda {

template <class Integer>
struct Division {
  Integer quotient, remainder;
};

// Exact for every non-negative int64_t: Granlund and Montgomery, "Division by invariant integers using
// multiplication", figure 4.1. With the dividend below 2^63, the sum below cannot overflow.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int64_t divisor) : divisor_(divisor), shift_(0) {
    while ((uint64_t{1} << shift_) < divisor_) ++shift_;
    const unsigned __int128 excess = (uint64_t{1} << shift_) - divisor_;
    reciprocal_ = static_cast<uint64_t>((excess << 64) / divisor_) + 1;
  }

  TANHEXP_INLINE Division<int64_t> divide(int64_t dividend) const {
    const uint64_t quotient = (high_half_of_product(dividend, reciprocal_) + dividend) >> shift_;
    return {static_cast<int64_t>(quotient), static_cast<int64_t>(dividend - quotient * divisor_)};
  }

 private:
  uint64_t divisor_, reciprocal_;
  int shift_;
};

// Exact for dividends below 256 and divisors up to 256, such as a thread's place in its block.
class SmallDivisor {
 public:
  SmallDivisor() = default;
  explicit SmallDivisor(int divisor)
      : divisor_(divisor), reciprocal_(static_cast<unsigned>(ceil_div(1 << kShift, divisor))) {}

  TANHEXP_INLINE Division<unsigned> divide(unsigned dividend) const {
    const unsigned quotient = dividend * reciprocal_ >> kShift;
    return {quotient, dividend - quotient * divisor_};
  }

 private:
  static constexpr int kShift = 16;

  unsigned divisor_, reciprocal_;
};

}  // namespace tanhexp::cuda
