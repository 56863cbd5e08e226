// What every op's forward and backward are built from: allocation, and the passes of the formula.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>

#include "sums.h"

namespace tanhexp {

// A flag for each of an op's tensor arguments, which begin with x, alpha and a.
using Wanted = const c10::List<bool>&;
using Gradients = std::vector<Tensor>;

inline void require_gradient(const Tensor& grad, const Tensor& y, Wanted wanted, size_t tensor_count) {
  require(valid_full_size(grad, y) && wanted.size() == tensor_count);
}

// at::empty_like, with fewer trips through the dispatcher.
inline Tensor allocate_like(const Tensor& x) {
  if (!x.is_non_overlapping_and_dense()) return at::empty_like(x);
  if (x.is_cpu()) return at::detail::empty_strided_cpu(x.sizes(), x.strides(), x.scalar_type());
  return at::empty_strided(x.sizes(), x.strides(), x.options());
}

inline Tensor allocate_like_if(bool wanted, const Tensor& x) { return wanted ? allocate_like(x) : Tensor(); }

inline Gradients defined_only(std::initializer_list<Tensor> gradients) {
  Gradients defined;
  std::copy_if(gradients.begin(), gradients.end(), std::back_inserter(defined),
               std::mem_fn(&Tensor::defined));
  return defined;
}

// Runs a fusion's forward and backward passes with the call's alpha and a.
class FormulaCall {
 public:
  FormulaCall(const Tensor& x, int64_t dim, const AlphaAndA& given)
      : channels(x, dim),
        coefficients{channels.value(given.alpha, given.alpha_value), channels.value(given.a, given.a_value)},
        given_(given) {}

  template <class Fused>
  void forward(const Fused& fused, at::TensorList inputs, const Tensor& y) const {
    run_pass(Forward<Fused>{{coefficients, fused}}, channels.axes(), inputs, y);
  }

  // Returns dalpha and da, where they are wanted. `sums` already knows where the fusion's own sums go.
  template <class Fused>
  std::pair<Tensor, Tensor> backward(const Fused& fused, Wanted wanted, at::TensorList inputs,
                                     at::TensorList outputs, Sums& sums) const {
    Tensor dalpha = sums.gradient(Fused::kSums, given_.alpha, wanted[1]);
    Tensor da = sums.gradient(Fused::kSums + 1, given_.a, wanted[2]);
    const WithFormula<Fused> arguments{coefficients, fused};
    const bool learns = dalpha.defined() || da.defined();
    run_pass(learns ? AnyPass(Backward<Fused, true>{arguments}) : AnyPass(Backward<Fused, false>{arguments}),
             channels.axes(), inputs, outputs, sums.totals());
    sums.fold();
    return {std::move(dalpha), std::move(da)};
  }

  Channels channels;
  const Coefficients coefficients;

 private:
  const AlphaAndA given_;
};

}  // namespace tanhexp
