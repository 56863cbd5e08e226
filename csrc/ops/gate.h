// The passes of the gate, D(n)(x) * up. Order 0 is the gated unit, and the other orders are its derivatives.
#pragma once

#include "passes.h"

namespace tanhexp {

template <int kDerivative>
struct Gate : Plain {
  static constexpr int kOrder = kDerivative, kInputs = 2, kGradients = 2;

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

// The forward of order 1 is left out: that pass is Backward<Plain, false>, with `up` as the incoming
// gradient.
using GatePasses =
    Joined<ForwardPasses<Gate<0>, Gate<2>, Gate<3>>, BackwardPasses<Gate<0>, Gate<1>, Gate<2>>>;

}  // namespace tanhexp
