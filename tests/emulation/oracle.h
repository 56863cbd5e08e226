// What each pass must give, from the definitions alone. It shares no code with csrc/.
#pragma once

#include <array>

namespace oracle {

using Exact = long double;

// An exact value, and how far off a kernel that keeps the promises of docs/accuracy.md may be.
struct Bounded {
  Exact value = 0, error = 0;
};

// Of the arithmetic type.
struct Precision {
  Exact epsilon, smallest_normal, largest;
  bool stores_halves;
};

struct Description {
  enum Kind { kForward, kBackward, kDxFromGrad, kDxFromDz, kMoments } kind;
  int order = 0;
  bool bias = false, gate = false, norm = false, residual = false, writes_dx = false, learns = false;
  bool copies_x = false;
};

// Of one channel of one sample.
struct Arguments {
  Exact alpha, a, bias, weight, mean, var, eps;
  Exact dz_sum, dz_normalised_sum, count;
  bool dz_is_scaled, sums_are_weighted;
};

// An element's outputs, and its terms of the channel's sums.
struct Expected {
  std::array<Bounded, 2> outputs;
  std::array<Bounded, 4> terms;
  int output_count = 0, term_count = 0;
  bool overflows = false;  // Whether an intermediate result does, so that nothing is promised.
};

// For every kind but kMoments, which is no sum of terms.
Expected expected(const Description& pass, const Precision& precision, const Arguments& arguments,
                  const std::array<Exact, 3>& inputs);

// At alpha = 1 and a = 0. The slope's error is measured in ulp of the sum of its terms' magnitudes.
struct Standard {
  Exact value, slope, slope_magnitude;
};
Standard standard(Exact x);

}  // namespace oracle
