// What can be fused around the formula: y = f(argument(x, ...)) * factor.
//
// A fusion reads kInputs full-size tensors (x first) and kValues numbers per channel. In backward
// it turns dz, the gradient of f's argument, into kGradients full-size gradients and kSums per-channel sums.
#pragma once

#include <cmath>

#include "formula.h"

namespace tanhexp {

constexpr int kNoCentre = -1;

struct Plain {
  static constexpr int kInputs = 1, kGradients = 1, kValues = 0, kSums = 0;
  static constexpr int kCentre = kNoCentre;  // Which value is subtracted from x before it is scaled.

  template <class Real>
  static TANHEXP_INLINE void load_channel(const Problem&, int64_t, Real*) {}

  template <class Math, class V>
  static TANHEXP_INLINE V argument(const V* in, const V*) {
    return in[0];
  }

  template <class V>
  static TANHEXP_INLINE V scaled(const V& y, const V*) {
    return y;
  }

  template <class Math, class V>
  static TANHEXP_INLINE void backward(const V&, const V&, const V& dz, const V*, const V*, V* out, V*) {
    out[0] = dz;
  }

  template <class Real>
  static TANHEXP_INLINE void finish(const Problem&, int64_t, double*) {}
};

// f(x + bias). Sums dbias.
struct Bias : Plain {
  static constexpr int kValues = 1, kSums = 1;

  template <class Real>
  static TANHEXP_INLINE void load_channel(const Problem& problem, int64_t channel, Real* values) {
    values[0] = problem.bias.at<Real>(channel);
  }

  template <class Math, class V>
  static TANHEXP_INLINE V argument(const V* in, const V* values) {
    return in[0] + values[0];
  }

  template <class Math, class V>
  static TANHEXP_INLINE void backward(const V&, const V&, const V& dz, const V*, const V*, V* out, V* sums) {
    out[0] = dz;
    sums[0] = sums[0] + dz;
  }
};

// f(gate) * up.
struct Gate : Plain {
  static constexpr int kInputs = 2, kGradients = 2;

  template <class V>
  static TANHEXP_INLINE V scaled(const V& y, const V* in) {
    return y * in[1];
  }

  template <class Math, class V>
  static TANHEXP_INLINE void backward(const V& grad, const V& f, const V& dz, const V*, const V*, V* out,
                                      V*) {
    out[0] = dz;
    out[1] = f * grad;
  }
};

// f((x - mean) * scale + bias + residual). Writes dx and dz, and sums dbias and dweight.
// That dx is for fixed statistics; with the batch's own, NormDx takes a second pass.
template <bool kResidual>
struct Norm : Plain {
  static constexpr int kInputs = 1 + kResidual, kGradients = 2, kValues = 3, kSums = 2;
  enum Value { kMean, kScale, kBias };
  static constexpr int kCentre = kMean;

  template <class Real>
  static TANHEXP_INLINE Real inverse_deviation(const Problem& problem, int64_t channel) {
    const Real var = problem.var.at<Real>(channel) + static_cast<Real>(problem.eps);
#ifdef __CUDA_ARCH__
    return rsqrt(var);  // A square root and a division would double the set-up of every thread.
#else
    return 1 / std::sqrt(var);
#endif
  }

  template <class Real>
  static TANHEXP_INLINE void load_channel(const Problem& problem, int64_t channel, Real* values) {
    values[kMean] = problem.mean.at<Real>(channel);
    values[kScale] = problem.weight.at<Real>(channel) * inverse_deviation<Real>(problem, channel);
    values[kBias] = problem.bias.at<Real>(channel);
  }

  // The mean is not folded into the bias: that would cancel badly when it is far above the deviation.
  template <class Math, class V>
  static TANHEXP_INLINE V argument(const V* in, const V* values) {
    const V z = Math::fma(in[0] - values[kMean], values[kScale], values[kBias]);
    if constexpr (kResidual) return z + in[1];
    return z;
  }

  template <class Math, class V>
  static TANHEXP_INLINE void backward(const V&, const V&, const V& dz, const V* in, const V* values, V* out,
                                      V* sums) {
    out[0] = dz * values[kScale];
    out[1] = dz;
    sums[0] = sums[0] + dz;
    sums[1] = Math::fma(dz, in[0] - values[kMean], sums[1]);
  }

  template <class Real>
  static TANHEXP_INLINE void finish(const Problem& problem, int64_t channel, double* sums) {
    sums[1] *= inverse_deviation<Real>(problem, channel);
  }
};

}  // namespace tanhexp
