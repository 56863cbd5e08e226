// The passes over memory, which the CPU and CUDA traversals both run. None of them indexes a tensor.
//
// A pass maps kInputs elements and kValues per-channel numbers to kOutputs elements, and adds to
// kSums per-channel sums:
//   load_channel  fills the values of one channel
//   apply         does one lane
//   finish        turns one channel's complete sums into its totals
// Lanes with no data must add nothing to the sums. They get 0, except that where the pass subtracts
// the value kCentre from x, x gets padding_for() that value.
// Format names the Stored type, its kLargest, and the Real type of the arithmetic, which it widens to.
#pragma once

#include <limits>

#include "fusions.h"

namespace tanhexp {

// Values: alpha, a, then the fusion's.
template <class Fused>
struct Activation {
  static constexpr int kValues = 2 + Fused::kValues;
  static constexpr int kCentre = Fused::kCentre == kNoCentre ? kNoCentre : 2 + Fused::kCentre;

  template <class Format, class Real>
  static TANHEXP_INLINE void load_channel(const Problem& problem, int64_t channel, Real* values) {
    // The largest u that Math::bounded allows must still outweigh a.
    constexpr Real kLowestA = std::numeric_limits<Real>::lowest() / 2;
    const Real a = problem.a.at<Real>(channel);
    values[0] = problem.alpha.at<Real>(channel);
    values[1] = a < kLowestA ? kLowestA : a;
    Fused::load_channel(problem, channel, values + 2);
  }
};

// Reads the fusion's inputs, writes y.
template <class Fused>
struct Forward : Activation<Fused> {
  static constexpr int kInputs = Fused::kInputs, kOutputs = 1, kSums = 0;

  template <class Math, class V>
  static TANHEXP_INLINE void apply(const V* in, const V* values, V* out, V*) {
    const V z = Fused::template argument<Math>(in, values + 2);
    out[0] = Fused::scaled(value<Math>(z, values[0], values[1]), in);
  }
};

// Reads the fusion's inputs and then the incoming gradient, writes the fusion's gradients.
// Sums the fusion's, then dalpha and da if it learns.
template <class Fused, bool kLearns>
struct Backward : Activation<Fused> {
  static constexpr int kInputs = Fused::kInputs + 1, kOutputs = Fused::kGradients;
  static constexpr int kSums = Fused::kSums + 2 * kLearns;

  template <class Math, class V>
  static TANHEXP_INLINE void apply(const V* in, const V* values, V* out, V* sums) {
    const V& grad = in[kInputs - 1];
    const V z = Fused::template argument<Math>(in, values + 2);
    const Derivatives<V> d = derivatives<Math>(z, values[0], values[1]);
    Fused::template backward<Math>(grad, d.f, Fused::scaled(d.df_dx, in) * grad, in, values + 2, out, sums);
    if constexpr (kLearns) {
      V* own = sums + Fused::kSums;
      own[0] = Math::fma(Fused::scaled(d.df_dalpha_over_x, in) * grad, z, own[0]);
      own[1] = Math::fma(Fused::scaled(d.df_da, in), grad, own[1]);
    }
  }

  template <class Format>
  static TANHEXP_INLINE void finish(const Problem& problem, int64_t channel, double* sums) {
    Fused::template finish<typename Format::Real>(problem, channel, sums);
  }
};

// BatchNorm's dx in training, once dbias and dweight are known. Reads x and either dz, if the first
// pass wrote it, or the incoming gradient.
template <bool kReadsDz>
struct NormDx : Activation<Norm<false>> {
  using Fused = Norm<false>;
  static constexpr int kOffset = Activation::kValues, kSlope = kOffset + 1;
  static constexpr int kInputs = 2, kOutputs = 1, kValues = kSlope + 1, kSums = 0;

  template <class Format, class Real>
  static TANHEXP_INLINE void load_channel(const Problem& problem, int64_t channel, Real* values) {
    Activation::load_channel<Format>(problem, channel, values);
    const Real share = Real(-1) / static_cast<Real>(problem.geometry.per_channel());
    values[kOffset] = share * problem.dbias.at<Real>(channel);
    values[kSlope] =
        share * problem.dweight.at<Real>(channel) * Fused::inverse_deviation<Real>(problem, channel);
  }

  template <class Math, class V>
  static TANHEXP_INLINE void apply(const V* in, const V* values, V* out, V*) {
    const V* norm = values + 2;
    V dz = in[1];
    if constexpr (!kReadsDz) {
      dz = derivatives<Math>(Fused::argument<Math>(in, norm), values[0], values[1]).df_dx * dz;
    }
    const V through_statistics = Math::fma(in[0] - norm[Fused::kMean], values[kSlope], values[kOffset]);
    out[0] = (dz + through_statistics) * norm[Fused::kScale];
  }
};

// Reads x. Its totals are the mean and the biased variance; it also updates the running statistics.
// Squares are taken about a pivot near the mean, so the variance does not cancel. The pivot is the
// median of three samples from across the batch, which an outlier cannot move.
struct Moments {
  static constexpr int kInputs = 1, kOutputs = 0, kValues = 1, kSums = 2;
  static constexpr int kCentre = 0;

  template <class Format>
  static TANHEXP_INLINE typename Format::Real sample(const Problem& problem, int64_t channel, int row_64ths,
                                                     int inner_64ths) {
    const Geometry& shape = problem.geometry;
    const auto* x = static_cast<const typename Format::Stored*>(problem.inputs[0].data);
    return Format::widen(x[(shape.outer * row_64ths >> 6) * problem.inputs[0].pitch + channel * shape.inner +
                           (shape.inner * inner_64ths >> 6)]);
  }

  template <class Format, class Real>
  static TANHEXP_INLINE void load_channel(const Problem& problem, int64_t channel, Real* values) {
    const Real first = sample<Format>(problem, channel, 11, 53);
    const Real second = sample<Format>(problem, channel, 33, 13);
    const Real third = sample<Format>(problem, channel, 55, 35);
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
  static TANHEXP_INLINE void finish(const Problem& problem, int64_t channel, double* sums) {
    using Real = typename Format::Real;
    Real pivot;
    load_channel<Format>(problem, channel, &pivot);
    const double count = static_cast<double>(problem.geometry.per_channel());
    const double shift = sums[0] / count, var = sums[1] / count - shift * shift;
    sums[0] = pivot + shift;
    sums[1] = var < 0 ? 0 : var;
    if (!problem.running_mean) return;
    const auto update = [&](void* running, double observed) {
      Real& statistic = static_cast<Real*>(running)[channel];
      statistic = static_cast<Real>((1 - problem.momentum) * statistic + problem.momentum * observed);
    };
    update(problem.running_mean, sums[0]);
    update(problem.running_var, sums[1] * count / (count - 1));
  }
};

// No x is nearer to the centre than this once it is stored, so it overflows only if every x does.
template <class Format, class Real>
TANHEXP_INLINE Real padding_for(Real centre) {
  const Real largest = Format::kLargest;
  return centre < -largest ? -largest : centre > largest ? largest : centre;
}

template <class Pass, class Format>
TANHEXP_INLINE void store_totals(const Problem& problem, int64_t channel, double* sums) {
  using Real = typename Format::Real;
  Pass::template finish<Format>(problem, channel, sums);
  TANHEXP_UNROLL
  for (int k = 0; k < Pass::kSums; ++k) {
    if (problem.totals[k]) static_cast<Real*>(problem.totals[k])[channel] = static_cast<Real>(sums[k]);
  }
}

template <class Fused, class Visitor>
void visit_stage(Stage stage, const Visitor& visitor) {
  if (stage == Stage::kForward) return visitor(Forward<Fused>{});
  if (stage == Stage::kBackward) return visitor(Backward<Fused, false>{});
  visitor(Backward<Fused, true>{});
}

// Calls visitor with an instance of the pass that the problem names.
template <class Visitor>
void visit_pass(const Problem& problem, const Visitor& visitor) {
  if (problem.stage == Stage::kMoments) return visitor(Moments{});
  if (problem.stage == Stage::kNormDxFromGrad) return visitor(NormDx<false>{});
  if (problem.stage == Stage::kNormDxFromDz) return visitor(NormDx<true>{});
  switch (problem.fusion) {
    case Fusion::kNone:
      return visit_stage<Plain>(problem.stage, visitor);
    case Fusion::kBias:
      return visit_stage<Bias>(problem.stage, visitor);
    case Fusion::kGate:
      return visit_stage<Gate>(problem.stage, visitor);
    case Fusion::kNorm:
      return visit_stage<Norm<false>>(problem.stage, visitor);
    case Fusion::kNormResidual:
      return visit_stage<Norm<true>>(problem.stage, visitor);
  }
}

}  // namespace tanhexp
