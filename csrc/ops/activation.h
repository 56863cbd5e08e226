// The passes of tanhexp: f(x) and f(x + bias).
#pragma once

#include "passes.h"

namespace tanhexp {

// Sums dbias.
struct Bias : Plain {
  static constexpr int kValues = 1, kSums = 1;

  ChannelValue bias;

  template <class Real>
  TANHEXP_INLINE void load_channel(Channel channel, Real* values) const {
    values[0] = bias.at<Real>(channel.index);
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

using ActivationPasses = Joined<ForwardPasses<Plain, Bias>, BackwardPasses<Plain, Bias>>;

}  // namespace tanhexp
