// The passes of the norms. BatchNorm has a mean and a variance for each channel, and GroupNorm for each group
// of channels of each sample.
#pragma once

#include <cmath>

#include "passes.h"

namespace tanhexp {

struct Normalisation {
  ChannelValue weight, bias, mean, var;
  double eps;
  int64_t groups, group_size;  // In a sample, and in channels.

  // Where a channel's mean and variance are.
  TANHEXP_INLINE int64_t group_of(Channel channel) const {
    return channel.sample * groups + (group_size == 1 ? channel.index : channel.index / group_size);
  }

  template <class Real>
  TANHEXP_INLINE Real inverse_deviation(int64_t group) const {
    const Real padded = var.at<Real>(group) + static_cast<Real>(eps);
#ifdef __CUDA_ARCH__
    return rsqrt(padded);  // A square root and a division would double the set-up of every thread.
#else
    return 1 / std::sqrt(padded);
#endif
  }
};

// f((x - mean) * scale + bias + residual). Backward sums dz and dz * normalised x, which are dbias and
// dweight. It writes dz if there is a residual, and then dz * scale, which is dx for fixed statistics.
template <bool kResidual, bool kWritesDx = false>
struct Norm : Plain {
  static constexpr int kInputs = 1 + kResidual, kGradients = kResidual + kWritesDx, kValues = 3, kSums = 2;
  enum Value { kMean, kScale, kBias };
  static constexpr int kCentre = kMean;

  Normalisation norm;

  template <class Real>
  TANHEXP_INLINE void load_channel(Channel channel, Real* values) const {
    const int64_t group = norm.group_of(channel);
    values[kMean] = norm.mean.at<Real>(group);
    values[kScale] = norm.weight.at<Real>(channel.index) * norm.inverse_deviation<Real>(group);
    values[kBias] = norm.bias.at<Real>(channel.index);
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
    if constexpr (kResidual) out[0] = dz;
    if constexpr (kWritesDx) out[kResidual] = dz * values[kScale];
    sums[0] = sums[0] + dz;
    sums[1] = Math::fma(dz, in[0] - values[kMean], sums[1]);
  }

  template <class Real>
  TANHEXP_INLINE void finish(Channel channel, double* sums) const {
    sums[1] *= norm.inverse_deviation<Real>(norm.group_of(channel));
  }
};

// The part of dx that passes through the mean and the variance: offset + slope * (x - mean).
struct ThroughStatistics {
  ChannelValue dz_sum, dz_normalised_sum;  // For each group.
  ChannelValue weight;                     // For each channel; 1 if the sums are already weighted.
  double count;                            // Of the terms in each sum.

  template <class Real>
  TANHEXP_INLINE void load(const Normalisation& norm, Channel channel, Real& offset, Real& slope) const {
    const int64_t group = norm.group_of(channel);
    const Real inverse_deviation = norm.inverse_deviation<Real>(group);
    const Real share = -weight.at<Real>(channel.index) / static_cast<Real>(count);
    offset = share * dz_sum.at<Real>(group) * inverse_deviation;
    slope = share * dz_normalised_sum.at<Real>(group) * inverse_deviation * inverse_deviation;
  }
};

// The second pass of backward, once the sums are known. Reads x and the incoming gradient, writes dx.
struct NormDxFromGrad : WithFormula<Norm<false>> {
  using Fused = Norm<false>;
  static constexpr int kOffset = WithFormula::kValues, kSlope = kOffset + 1;
  static constexpr int kInputs = 2, kOutputs = 1, kValues = kSlope + 1, kSums = 0;
  static constexpr bool kHigherOrder = false;

  ThroughStatistics through;

  template <class Format, class Real>
  TANHEXP_INLINE void load_channel(const Problem& problem, Channel channel, Real* values) const {
    WithFormula::load_channel<Format>(problem, channel, values);
    through.load(fused.norm, channel, values[kOffset], values[kSlope]);
  }

  template <class Math, class V>
  static TANHEXP_INLINE void apply(const V* in, const V* values, V* out, V*) {
    const V* norm = values + 2;
    const V dz = value<1, Math>(Fused::argument<Math>(in, norm), values[0], values[1]) * in[1];
    const V rest = Math::fma(in[0] - norm[Fused::kMean], values[kSlope], values[kOffset]);
    out[0] = Math::fma(dz, norm[Fused::kScale], rest);
  }
};

// The same from what the first pass wrote, in place of the incoming gradient: dz, or dz * scale.
struct NormDxFromDz {
  enum Value { kMean, kScale, kOffset, kSlope };
  static constexpr int kInputs = 2, kOutputs = 1, kValues = 4, kSums = 0, kCentre = kMean;
  static constexpr bool kHigherOrder = false;

  Normalisation norm;
  ThroughStatistics through;
  bool is_scaled;

  template <class Format, class Real>
  TANHEXP_INLINE void load_channel(const Problem&, Channel channel, Real* values) const {
    const int64_t group = norm.group_of(channel);
    values[kMean] = norm.mean.at<Real>(group);
    values[kScale] =
        is_scaled ? 1 : norm.weight.at<Real>(channel.index) * norm.inverse_deviation<Real>(group);
    through.load(norm, channel, values[kOffset], values[kSlope]);
  }

  template <class Math, class V>
  static TANHEXP_INLINE void apply(const V* in, const V* values, V* out, V*) {
    const V rest = Math::fma(in[0] - values[kMean], values[kSlope], values[kOffset]);
    out[0] = Math::fma(in[1], values[kScale], rest);
  }
};

// Reads x. Its totals are the mean and the biased variance; it also updates any running statistics.
// Squares are taken about a pivot near the mean, so the variance does not cancel. The pivot is the
// median of three elements from across the channel, which an outlier cannot move.
struct Moments {
  static constexpr int kInputs = 1, kOutputs = 0, kValues = 1, kSums = 2, kCentre = 0;
  static constexpr bool kHigherOrder = false;

  void* running_mean;
  void* running_var;
  double momentum;

  template <class Format>
  static TANHEXP_INLINE typename Format::Real element(const Problem& problem, Channel channel, int row_64ths,
                                                      int inner_64ths) {
    const Geometry& shape = problem.geometry;
    const auto* x = static_cast<const typename Format::Stored*>(problem.inputs[0].data);
    const int64_t row = channel.sample * shape.outer + (shape.outer * row_64ths >> 6);
    const int64_t column = channel.index * shape.inner + (shape.inner * inner_64ths >> 6);
    return Format::widen(x[row * problem.inputs[0].pitch + column]);
  }

  template <class Format, class Real>
  TANHEXP_INLINE void load_channel(const Problem& problem, Channel channel, Real* values) const {
    const Real first = element<Format>(problem, channel, 11, 53);
    const Real second = element<Format>(problem, channel, 33, 13);
    const Real third = element<Format>(problem, channel, 55, 35);
    const Real low = first < second ? first : second, high = first < second ? second : first;
    values[0] = third < low ? low : third > high ? high : third;
  }

  template <class Math, class V>
  static TANHEXP_INLINE void apply(const V* in, const V* values, V*, V* sums) {
    const V deviation = in[0] - values[0];
    sums[0] = sums[0] + deviation;
    sums[1] = Math::fma(deviation, deviation, sums[1]);
  }

  template <class Format>
  TANHEXP_INLINE void finish(const Problem& problem, Channel channel, double* sums) const {
    using Real = typename Format::Real;
    Real pivot;
    load_channel<Format>(problem, channel, &pivot);
    const double count = static_cast<double>(problem.geometry.per_channel());
    const double shift = sums[0] / count, var = sums[1] / count - shift * shift;
    sums[0] = pivot + shift;
    sums[1] = var < 0 ? 0 : var;
    if (!running_mean) return;
    const auto update = [&](void* running, double observed) {
      Real& statistic = static_cast<Real*>(running)[channel.index];
      statistic = static_cast<Real>((1 - momentum) * statistic + momentum * observed);
    };
    update(running_mean, sums[0]);
    update(running_var, sums[1] * count / (count - 1));
  }
};

using NormPasses = Joined<ForwardPasses<Norm<false>, Norm<true>>,
                          BackwardPasses<Norm<false>, Norm<true>, Norm<false, true>, Norm<true, true>>,
                          PassList<NormDxFromGrad, NormDxFromDz, Moments>>;

}  // namespace tanhexp
