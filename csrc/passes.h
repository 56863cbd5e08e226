// What a pass over memory is, and the forward and backward passes that any fusion gets.
//
// The CPU and CUDA traversals both run every pass, and no pass indexes a tensor. A pass is a plain struct of
// its per-channel arguments. It maps kInputs elements and kValues per-channel numbers to kOutputs elements,
// and adds to kSums per-channel sums:
//   read    names, in order, the kSources numbers that a channel's values and totals come from
//   derive  turns one channel's sources into its values
//   apply   does one lane
//   finish  turns one channel's complete sums into its kTotals totals, in place
// Reading is apart from deriving so that a GPU can issue all the loads at once, and a CPU can derive whole
// vectors of channels. A Reader has three kinds of source:
//   channel(value)      the channel's own value, which is the same in every sample
//   group(value)        the value of the channel's group in its sample
//   element(row, inner) an element of the channel in the first input, so many 64ths along each of its axes
// Lanes with no data must add nothing to the sums. Such lanes get 0, except that where the pass subtracts
// the value kCentre from x, x gets padding_for() that value.
// kHigherOrder says that the pass takes a second or third derivative, which needs s to full relative
// accuracy. Format names the Stored type, that type's kLargest, and the Real type of the arithmetic.
#pragma once

#include <limits>

#include "formula.h"

namespace tanhexp {

constexpr int kNoCentre = -1;

// A fusion surrounds the formula: y = scaled(D(kOrder)(argument(x, ...))). Plain adds nothing, and the
// others derive from Plain. A fusion reads kInputs full-size tensors (x first) and kValues numbers per
// channel. In backward it turns dz, the gradient of the argument, into kGradients full-size gradients and
// kSums sums.
struct Plain {
  static constexpr int kOrder = 0, kInputs = 1, kGradients = 1, kSources = 0, kValues = 0, kSums = 0;
  static constexpr int kCentre = kNoCentre;

  template <class Reader>
  TANHEXP_INLINE void read(Reader&) const {}

  template <class Real>
  TANHEXP_INLINE void derive(const Real*, Real*) const {}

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
  TANHEXP_INLINE void finish(const Real*, double*) const {}
};

struct Coefficients {
  ChannelValue alpha, a;
};

// Sources and values: alpha, a, then the fusion's.
template <class Fused>
struct WithFormula {
  static constexpr int kSources = 2 + Fused::kSources, kValues = 2 + Fused::kValues;
  static constexpr int kCentre = Fused::kCentre == kNoCentre ? kNoCentre : 2 + Fused::kCentre;

  Coefficients coefficients;
  Fused fused;

  template <class Reader>
  TANHEXP_INLINE void read(Reader& reader) const {
    reader.channel(coefficients.alpha);
    reader.channel(coefficients.a);
    fused.read(reader);
  }

  template <class Real>
  TANHEXP_INLINE void derive(const Real* sources, Real* values) const {
    // The largest u that Math::bounded allows must still outweigh a.
    constexpr Real kLowestA = std::numeric_limits<Real>::lowest() / 2;
    values[0] = sources[0];
    values[1] = sources[1] < kLowestA ? kLowestA : sources[1];
    fused.derive(sources + 2, values + 2);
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
// The sums are the fusion's own, then dalpha and da if kLearns.
template <class Fused, bool kLearns>
struct Backward : WithFormula<Fused> {
  static constexpr int kInputs = Fused::kInputs + 1, kOutputs = Fused::kGradients;
  static constexpr int kSums = Fused::kSums + 2 * kLearns, kTotals = kSums;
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

  template <class Real>
  TANHEXP_INLINE void finish(const Geometry&, const Real* sources, double* sums) const {
    this->fused.finish(sources + 2, sums);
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

// Where the source element(row_64ths, inner_64ths) of the first channel of the first sample lies.
constexpr int64_t element_offset(const Problem& problem, int row_64ths, int inner_64ths) {
  const Geometry& shape = problem.geometry;
  return (shape.outer * row_64ths >> 6) * problem.inputs[0].pitch + (shape.inner * inner_64ths >> 6);
}

}  // namespace tanhexp
