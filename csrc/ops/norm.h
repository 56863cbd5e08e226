// The passes of the norms. BatchNorm has a mean and a variance for each channel, and GroupNorm for each group
// of channels of each sample.
#pragma once

#include <cmath>

#include "passes.h"

namespace tanhexp {

struct Normalisation {
  enum Source { kWeight, kBias, kMean, kVar, kSources };

  ChannelValue weight, bias, mean, var;
  double eps;

  template <class Reader>
  TANHEXP_INLINE void read(Reader& reader) const {
    reader.channel(weight);
    reader.channel(bias);
    reader.group(mean);
    reader.group(var);
  }

  template <class Real>
  TANHEXP_INLINE Real inverse_deviation(const Real* sources) const {
    const Real padded = sources[kVar] + static_cast<Real>(eps);
#ifdef __CUDA_ARCH__
    return rsqrt(padded);  // A square root and a division would take several times the instructions.
#else
    return 1 / std::sqrt(padded);
#endif
  }

  template <class Real>
  TANHEXP_INLINE Real scale(const Real* sources) const {
    return sources[kWeight] * inverse_deviation(sources);
  }
};

// f((x - mean) * scale + bias + residual). Backward sums dz and dz * normalised x, which are dbias and
// dweight. Backward writes dz if there is a residual, and then dz * scale, which is dx for fixed statistics.
template <bool kResidual, bool kWritesDx = false>
struct Norm : Plain {
  static constexpr int kInputs = 1 + kResidual, kGradients = kResidual + kWritesDx, kSums = 2;
  static constexpr int kSources = Normalisation::kSources, kValues = 3;
  enum Value { kMean, kScale, kBias };
  static constexpr int kCentre = kMean;

  Normalisation norm;

  template <class Reader>
  TANHEXP_INLINE void read(Reader& reader) const {
    norm.read(reader);
  }

  template <class Real>
  TANHEXP_INLINE void derive(const Real* sources, Real* values) const {
    values[kMean] = sources[Normalisation::kMean];
    values[kScale] = norm.scale(sources);
    values[kBias] = sources[Normalisation::kBias];
  }

  // The mean is not folded into the bias: a mean far above the deviation would then cancel badly.
  template <class Math, class V>
  static TANHEXP_INLINE V argument(const V* in, const V* values) {
    const V z = Math::fma(in[0] - values[kMean], values[kScale], values[kBias]);
    if constexpr (kResidual) return z + in[1];
    return z;
  }

  template <class Math, class V>
  static TANHEXP_INLINE void backward(const V&, const V&, const V& dz, const V* in, const V* values, V* out,
                                      V* sums) {
    if constexpr (kResidual) out[0] = dz;
    if constexpr (kWritesDx) out[kResidual] = dz * values[kScale];
    sums[0] = sums[0] + dz;
    sums[1] = Math::fma(dz, in[0] - values[kMean], sums[1]);
  }

  template <class Real>
  TANHEXP_INLINE void finish(const Real* sources, double* sums) const {
    sums[1] *= norm.inverse_deviation(sources);
  }
};

// The part of dx that passes through the mean and the variance: offset + slope * (x - mean).
struct ThroughStatistics {
  // These follow the Normalisation's sources.
  enum Source { kDzSum = Normalisation::kSources, kDzNormalisedSum, kSources };

  ChannelValue dz_sum, dz_normalised_sum;
  bool is_weighted;  // Whether the terms of the sums already include their channels' weights.
  double count;      // Of the terms in each sum.

  template <class Reader>
  TANHEXP_INLINE void read(Reader& reader) const {
    reader.group(dz_sum);
    reader.group(dz_normalised_sum);
  }

  template <class Real>
  TANHEXP_INLINE void derive(const Normalisation& norm, const Real* sources, Real& offset,
                             Real& slope) const {
    const Real inverse_deviation = norm.inverse_deviation(sources), weight = sources[Normalisation::kWeight];
    const Real share = -(is_weighted ? 1 : weight) / static_cast<Real>(count);
    offset = share * sources[kDzSum] * inverse_deviation;
    slope = share * sources[kDzNormalisedSum] * inverse_deviation * inverse_deviation;
  }
};

// The second pass of backward, once the sums are known. Reads x and the incoming gradient, writes dx.
struct NormDxFromGrad : WithFormula<Norm<false>> {
  using Fused = Norm<false>;
  static constexpr int kOffset = WithFormula::kValues, kSlope = kOffset + 1;
  static constexpr int kInputs = 2, kOutputs = 1, kSums = 0;
  static constexpr int kSources = 2 + ThroughStatistics::kSources, kValues = kSlope + 1;
  static constexpr bool kHigherOrder = false;

  ThroughStatistics through;

  template <class Reader>
  TANHEXP_INLINE void read(Reader& reader) const {
    WithFormula::read(reader);
    through.read(reader);
  }

  template <class Real>
  TANHEXP_INLINE void derive(const Real* sources, Real* values) const {
    WithFormula::derive(sources, values);
    through.derive(fused.norm, sources + 2, values[kOffset], values[kSlope]);
  }

  template <class Math, class V>
  static TANHEXP_INLINE void apply(const V* in, const V* values, V* out, V*) {
    const V* norm = values + 2;
    const V dz = value<1, Math>(Fused::argument<Math>(in, norm), values[0], values[1]) * in[1];
    const V rest = Math::fma(in[0] - norm[Fused::kMean], values[kSlope], values[kOffset]);
    out[0] = Math::fma(dz, norm[Fused::kScale], rest);
  }
};

// The second pass again, but it reads what the first pass wrote: dz, or dz * scale if `is_scaled`.
struct NormDxFromDz {
  enum Value { kMean, kScale, kOffset, kSlope };
  static constexpr int kInputs = 2, kOutputs = 1, kSums = 0;
  static constexpr int kSources = ThroughStatistics::kSources, kValues = 4, kCentre = kMean;
  static constexpr bool kHigherOrder = false;

  Normalisation norm;
  ThroughStatistics through;
  bool is_scaled;

  template <class Reader>
  TANHEXP_INLINE void read(Reader& reader) const {
    norm.read(reader);
    through.read(reader);
  }

  template <class Real>
  TANHEXP_INLINE void derive(const Real* sources, Real* values) const {
    const Real scale = norm.scale(sources);
    values[kMean] = sources[Normalisation::kMean];
    values[kScale] = is_scaled ? 1 : scale;
    through.derive(norm, sources, values[kOffset], values[kSlope]);
  }

  template <class Math, class V>
  static TANHEXP_INLINE void apply(const V* in, const V* values, V* out, V*) {
    const V rest = Math::fma(in[0] - values[kMean], values[kSlope], values[kOffset]);
    out[0] = Math::fma(in[1], values[kScale], rest);
  }
};

// Reads x. The totals are the mean, the biased variance, and the new running statistics.
// Squares are taken about a pivot near the mean, so the variance does not cancel. The pivot is the
// median of three elements from across the channel, which an outlier cannot move.
struct Moments {
  enum Source { kFirst, kSecond, kThird, kRunningMean, kRunningVar, kSources };
  static constexpr int kInputs = 1, kOutputs = 0, kValues = 1, kSums = 2, kTotals = 4, kCentre = 0;
  static constexpr bool kHigherOrder = false;

  ChannelValue running_mean, running_var;
  double momentum;

  template <class Reader>
  TANHEXP_INLINE void read(Reader& reader) const {
    reader.element(11, 53);
    reader.element(33, 13);
    reader.element(55, 35);
    reader.channel(running_mean);
    reader.channel(running_var);
  }

  template <class Real>
  TANHEXP_INLINE void derive(const Real* sources, Real* values) const {
    const Real first = sources[kFirst], second = sources[kSecond], third = sources[kThird];
    const Real low = first < second ? first : second, high = first < second ? second : first;
    const Real capped = third > high ? high : third;
    values[0] = third < low ? low : capped;
  }

  template <class Math, class V>
  static TANHEXP_INLINE void apply(const V* in, const V* values, V*, V* sums) {
    const V deviation = in[0] - values[0];
    sums[0] = sums[0] + deviation;
    sums[1] = Math::fma(deviation, deviation, sums[1]);
  }

  template <class Real>
  TANHEXP_INLINE void finish(const Geometry& shape, const Real* sources, double* sums) const {
    Real pivot;
    derive(sources, &pivot);
    const double count = static_cast<double>(shape.per_channel());
    const double shift = sums[0] / count, var = sums[1] / count - shift * shift;
    sums[0] = pivot + shift;
    sums[1] = var < 0 ? 0 : var;
    sums[2] = (1 - momentum) * sources[kRunningMean] + momentum * sums[0];
    sums[3] = (1 - momentum) * sources[kRunningVar] + momentum * (sums[1] * (count / (count - 1)));
  }
};

using NormPasses = Joined<ForwardPasses<Norm<false>, Norm<true>>,
                          BackwardPasses<Norm<false>, Norm<true>, Norm<false, true>, Norm<true, true>>,
                          PassList<NormDxFromGrad, NormDxFromDz, Moments>>;

}  // namespace tanhexp
