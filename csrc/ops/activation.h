// The passes of tanhexp: f(x) and f(x + bias).
#pragma once

#include "passes.h"

namespace tanhexp {

// The one sum is dbias.
struct Bias : Plain {
  static constexpr int kSources = 1, kValues = 1, kSums = 1;

  ChannelValue bias;

  template <class Reader>
  TANHEXP_INLINE void read(Reader& reader) const {
    reader.channel(bias);
  }

  template <class Real>
  TANHEXP_INLINE void derive(const Real* sources, Real* values) const {
    values[0] = sources[0];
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

// Writes f(x), and a copy of x. In place under autograd, the copy is what backward reads.
struct ForwardAndCopy : Forward<Plain> {
  static constexpr int kOutputs = 2;

  template <class Math, class V>
  static TANHEXP_INLINE void apply(const V* in, const V* values, V* out, V* sums) {
    out[1] = in[0];
    Forward<Plain>::apply<Math>(in, values, out, sums);
  }
};

using ActivationPasses =
    Joined<ForwardPasses<Plain, Bias>, PassList<ForwardAndCopy>, BackwardPasses<Plain, Bias>>;

}  // namespace tanhexp
