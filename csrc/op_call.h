// What every op's forward and backward are built from: allocation, per-channel values and their gradients.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/OpMathType.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>

#include "arguments.h"
#include "layout.h"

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

inline void* data_or_null(const Tensor& t) { return t.defined() ? t.mutable_data_ptr() : nullptr; }

// From totals for each channel, and perhaps each sample, to the parameter's own shape and dtype.
inline Tensor as_gradient_of(const OptionalTensor& parameter, Tensor total) {
  if (!total.defined()) return total;
  if (total.dim() == 2) total = total.sum(0);
  if (parameter->numel() != total.numel()) total = total.sum(0, /*keepdim=*/true);
  if (parameter->dim() != 1) total = total.view(parameter->sizes());
  return total.scalar_type() == parameter->scalar_type() ? total : total.to(parameter->scalar_type());
}

// A call's per-channel side: keeps its values alive in the arithmetic type, and allocates its totals.
class Channels {
 public:
  Channels(const Tensor& x, int64_t dim) : x_(x), dim_(dim), real_(at::toOpMathType(x.scalar_type())) {}

  ChannelValue value(const OptionalTensor& t, double number_if_absent = 0) {
    if (!present(t)) return {nullptr, 0, number_if_absent};
    // An in-place kernel must not overwrite values that it has yet to read.
    const bool copy = t->scalar_type() != real_ || t->is_alias_of(x_);
    const Tensor& values = copy ? converted_.emplace_back(t->to(real_, false, true)) : *t;
    TORCH_CHECK(values.const_data_ptr() || t->numel() == 0, "tanhexp_cuda: a parameter's storage was freed");
    if (t->numel() == 1) return {values.const_data_ptr(), 0, 0};
    span_channels();
    return {values.const_data_ptr(), values.stride(0), 0};
  }

  void span_channels() { axes_.channel_dim = dim_; }
  void span_samples() { axes_.per_sample = true; }
  Axes axes() const { return axes_; }

  // `leading` dimensions of totals. Call this after every value(), which settles how many channels there are.
  Tensor totals(at::DimVector leading = {}) const {
    if (axes_.per_sample) leading.push_back(x_.size(0));
    leading.push_back(axes_.channel_dim ? x_.size(dim_) : 1);
    Tensor totals = x_.is_cpu() ? Tensor(at::detail::empty_cpu(leading, real_))
                                : at::empty(leading, x_.options().dtype(real_));
    return x_.numel() == 0 ? totals.zero_() : totals;
  }

  Tensor totals_if(bool wanted) const { return wanted ? totals() : Tensor(); }

 private:
  const Tensor& x_;
  int64_t dim_;
  at::ScalarType real_;
  Axes axes_;
  c10::SmallVector<Tensor, 4> converted_;
};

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

  // Returns dalpha and da, where they are wanted. `totals` has the fusion's own.
  template <class Fused>
  std::pair<Tensor, Tensor> backward(const Fused& fused, Wanted wanted, at::TensorList inputs,
                                     at::TensorList outputs, Totals totals = {}) const {
    const Tensor dalpha = channels.totals_if(wanted[1] && present(given_.alpha));
    const Tensor da = channels.totals_if(wanted[2] && present(given_.a));
    totals[Fused::kSums] = data_or_null(dalpha);
    totals[Fused::kSums + 1] = data_or_null(da);
    const WithFormula<Fused> arguments{coefficients, fused};
    const bool learns = dalpha.defined() || da.defined();
    run_pass(learns ? AnyPass(Backward<Fused, true>{arguments}) : AnyPass(Backward<Fused, false>{arguments}),
             channels.axes(), inputs, outputs, totals);
    return {as_gradient_of(given_.alpha, dalpha), as_gradient_of(given_.a, da)};
  }

  Channels channels;
  const Coefficients coefficients;

 private:
  const AlphaAndA given_;
};

}  // namespace tanhexp
