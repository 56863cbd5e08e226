// What a pass over memory is, and the forward and backward passes that any fusion gets.
//
// The CPU and CUDA traversals both run every pass, and no pass indexes a full-size tensor. A pass is a plain
// struct of its per-channel arguments. It maps kInputs elements and kValues per-channel numbers to kOutputs
// elements, and adds to kSums per-channel sums:
//   load_channel  fills the values of one channel
//   apply         does one lane
//   finish        turns one channel's complete sums into its totals
// Lanes with no data must add nothing to the sums. They get 0, except that where the pass subtracts
// the value kCentre from x, x gets padding_for() that value.
// kHigherOrder says that it takes a second or third derivative, which needs s to full relative accuracy.
// Format names the Stored type, its kLargest, and the Real type of the arithmetic, which it widens to.
#pragma once

#include <limits>

#include "formula.h"

namespace tanhexp {

constexpr int kNoCentre = -1;

// A fusion surrounds the formula: y = scaled(D(kOrder)(argument(x, ...))). This one adds nothing, and the
// others derive from it. A fusion reads kInputs full-size tensors (x first) and kValues numbers per channel.
// In backward it turns dz, the gradient of the argument, into kGradients full-size gradients and kSums sums.
struct Plain {
  static constexpr int kOrder = 0, kInputs = 1, kGradients = 1, kValues = 0, kSums = 0;
  static constexpr int kCentre = kNoCentre;

  template <class Real>
  TANHEXP_INLINE void load_channel(Channel, Real*) const {}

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
  TANHEXP_INLINE void finish(Channel, double*) const {}
};

struct Coefficients {
  ChannelValue alpha, a;
};

// Values: alpha, a, then the fusion's.
template <class Fused>
struct WithFormula {
  static constexpr int kValues = 2 + Fused::kValues;
  static constexpr int kCentre = Fused::kCentre == kNoCentre ? kNoCentre : 2 + Fused::kCentre;

  Coefficients coefficients;
  Fused fused;

  template <class Format, class Real>
  TANHEXP_INLINE void load_channel(const Problem&, Channel channel, Real* values) const {
    // The largest u that Math::bounded allows must still outweigh a.
    constexpr Real kLowestA = std::numeric_limits<Real>::lowest() / 2;
    const Real a = coefficients.a.at<Real>(channel.index);
    values[0] = coefficients.alpha.at<Real>(channel.index);
    values[1] = a < kLowestA ? kLowestA : a;
    fused.load_channel(channel, values + 2);
  }
};

// Reads the fusion's inputs, writes y.
template <class Fused>
struct Forward : WithFormula<Fused> {
  static constexpr int kInputs = Fused::kInputs, kOutputs = 1, kSums = 0;
  static constexpr bool kHigherOrder = Fused::kOrder > 1;

  template <class Math, class V>
  static TANHEXP_INLINE void apply(const V* in, const V* values, V* out, V*) {
    const V z = Fused::template argument<Math>(in, values + 2);
    out[0] = Fused::scaled(value<Fused::kOrder, Math>(z, values[0], values[1]), in);
  }
};

// Reads the fusion's inputs and then the incoming gradient, writes the fusion's gradients.
// Sums the fusion's, then dalpha and da if it learns.
template <class Fused, bool kLearns>
struct Backward : WithFormula<Fused> {
  static constexpr int kInputs = Fused::kInputs + 1, kOutputs = Fused::kGradients;
  static constexpr int kSums = Fused::kSums + 2 * kLearns;
  static constexpr bool kHigherOrder = Fused::kOrder > 0;

  // The incoming gradient comes last: its product with another input could overflow where f is flat.
  template <class V>
  struct Weigh {
    const V* in;

    TANHEXP_INLINE V operator()(const V& v) const { return Fused::scaled(v, in) * in[kInputs - 1]; }
  };

  template <class Math, class V>
  static TANHEXP_INLINE void apply(const V* in, const V* values, V* out, V* sums) {
    const V z = Fused::template argument<Math>(in, values + 2);
    const Backpropagated<V> result = backpropagate<Fused::kOrder, kLearns, Math>(
        z, values[0], values[1], Weigh<V>{in}, sums + Fused::kSums);
    Fused::template backward<Math>(in[kInputs - 1], result.f, result.dx, in, values + 2, out, sums);
  }

  template <class Format>
  TANHEXP_INLINE void finish(const Problem&, Channel channel, double* sums) const {
    this->fused.template finish<typename Format::Real>(channel, sums);
  }
};

template <class... Passes>
struct PassList {};

template <class... Fused>
using ForwardPasses = PassList<Forward<Fused>...>;

template <class... Fused>
using BackwardPasses = PassList<Backward<Fused, false>..., Backward<Fused, true>...>;

// Only declared: decltype(list + list) joins two lists.
template <class... Left, class... Right>
PassList<Left..., Right...> operator+(PassList<Left...>, PassList<Right...>);

template <class... Lists>
using Joined = decltype((Lists{} + ...));

// Pad with the centre, clamped to the storage type's range, so padding cannot overflow unless real data does.
template <class Format, class Real>
TANHEXP_INLINE Real padding_for(Real centre) {
  const Real largest = Format::kLargest;
  return centre < -largest ? -largest : centre > largest ? largest : centre;
}

template <class Format, class Pass>
TANHEXP_INLINE void store_totals(const Pass& pass, const Problem& problem, Channel channel, double* sums) {
  using Real = typename Format::Real;
  pass.template finish<Format>(problem, channel, sums);
  const int64_t index = channel.sample * problem.geometry.channels + channel.index;
  TANHEXP_UNROLL
  for (int k = 0; k < Pass::kSums; ++k) {
    if (problem.totals[k]) static_cast<Real*>(problem.totals[k])[index] = static_cast<Real>(sums[k]);
  }
}

}  // namespace tanhexp
