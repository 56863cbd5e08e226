// The forward and backward that BatchNorm and GroupNorm share, once their statistics are known.
#pragma once

#include "op_call.h"

namespace tanhexp {

// The tensor arguments of both ops, in order. Channels lie along dimension 1.
struct NormArguments {
  enum Position { kX, kAlpha, kA, kWeight, kBias, kResidual, kMean, kVar, kCount };

  const Tensor& x;
  AlphaAndA coefficients;
  const OptionalTensor &weight, &bias, &residual;

  bool valid() const {
    return is_floating_array(x) && x.dim() >= 2 && coefficients.fit(x, x.size(1)) &&
           valid_per_channel(weight, x, x.size(1)) && valid_per_channel(bias, x, x.size(1)) &&
           valid_full_size(residual, x);
  }
};

// The mean and biased variance of each channel of x, over the whole batch or in each sample.
inline std::tuple<Tensor, Tensor> moments_of(const Tensor& x, bool per_sample, const Moments& pass = {}) {
  Channels channels(x, 1);
  channels.span_channels();
  if (per_sample) channels.span_samples();
  Tensor mean = channels.totals(), var = channels.totals();
  run_pass(pass, channels.axes(), x, {}, {data_or_null(mean), data_or_null(var)});
  return {std::move(mean), std::move(var)};
}

class NormCall {
 public:
  // `mean` and `var` are 1-D: for each channel, or with `groups` for each group of each sample.
  NormCall(const NormArguments& given, const Tensor& mean, const Tensor& var, double eps,
           std::optional<int64_t> groups = {})
      : given_(given), call_(given.x, 1, given.coefficients) {
    Channels& channels = call_.channels;
    channels.span_channels();
    if (groups) channels.span_samples();
    const int64_t width = given.x.size(1);
    norm_ = {channels.value(given.weight, 1),
             channels.value(given.bias),
             channels.value(mean),
             channels.value(var),
             eps,
             groups.value_or(width),
             groups ? width / *groups : 1};
  }

  Channels& channels() { return call_.channels; }

  Tensor forward() const {
    const Tensor& x = given_.x;
    Tensor y = allocate_like(x);
    present(given_.residual) ? call_.forward(Norm<true>{{}, norm_}, {x, *given_.residual}, y)
                             : call_.forward(Norm<false>{{}, norm_}, x, y);
    return y;
  }

  // If the statistics are x's own, dx takes a second pass. `through_statistics` then gets the first pass's
  // totals of dz and of dz * normalised x, and returns a ThroughStatistics.
  template <class Function>
  Gradients backward(const Tensor& grad, Wanted wanted, bool own_statistics,
                     const Function& through_statistics) {
    using At = NormArguments;
    const Tensor& x = given_.x;
    require_gradient(grad, x, wanted, At::kCount);
    TORCH_CHECK_VALUE(!wanted[At::kMean] && !wanted[At::kVar], "mean and var must not require grad");
    const bool has_residual = present(given_.residual), two_passes = own_statistics && wanted[At::kX];
    const bool wants_weight = wanted[At::kWeight] && present(given_.weight);
    const bool wants_bias = wanted[At::kBias] && present(given_.bias);
    const Tensor dx = allocate_like_if(wanted[At::kX], x);
    const Tensor dresidual = allocate_like_if(wanted[At::kResidual] && has_residual, x);
    const Tensor dbias = channels().totals_if(wants_bias || two_passes);
    const Tensor dweight = channels().totals_if(wants_weight || two_passes);

    // The second pass reads dz back where that is cheaper than computing it again: it spares a read of
    // the residual, and on the CPU arithmetic costs more than memory. If nobody wants dz, it waits in dx.
    const bool reads_dz = two_passes && (has_residual || !traits_of(x).prefers_recomputing);
    const Tensor& dz = reads_dz && !dresidual.defined() ? dx : dresidual;
    const bool writes_dx = dx.defined() && (!two_passes || (reads_dz && !has_residual));
    const auto first_pass = [&](auto fused, at::TensorList inputs, at::TensorList outputs) {
      fused.norm = norm_;
      return call_.backward(fused, wanted, inputs, outputs, {data_or_null(dbias), data_or_null(dweight)});
    };
    const auto [dalpha, da] =
        has_residual ? writes_dx ? first_pass(Norm<true, true>{}, {x, *given_.residual, grad}, {dz, dx})
                                 : first_pass(Norm<true>{}, {x, *given_.residual, grad}, dz)
        : writes_dx  ? first_pass(Norm<false, true>{}, {x, grad}, dx)
                     : first_pass(Norm<false>{}, {x, grad}, {});
    if (two_passes && x.numel() > 0) {
      const ThroughStatistics through = through_statistics(dbias, dweight);
      reads_dz ? dx_from_dz(dx, dz, through, /*is_scaled=*/writes_dx) : dx_from_grad(dx, grad, through);
    }
    return defined_only({dx, dalpha, da, wants_weight ? as_gradient_of(given_.weight, dweight) : Tensor(),
                         wants_bias ? as_gradient_of(given_.bias, dbias) : Tensor(), dresidual});
  }

  void dx_from_dz(const Tensor& dx, const Tensor& dz, const ThroughStatistics& through,
                  bool is_scaled) const {
    run_pass(NormDxFromDz{norm_, through, is_scaled}, call_.channels.axes(), {given_.x, dz}, dx);
  }

  void dx_from_grad(const Tensor& dx, const Tensor& grad, const ThroughStatistics& through) const {
    const NormDxFromGrad pass{{call_.coefficients, {{}, norm_}}, through};
    run_pass(pass, call_.channels.axes(), {given_.x, grad}, dx);
  }

  ChannelValue weight() const { return norm_.weight; }

 private:
  const NormArguments given_;
  FormulaCall call_;
  Normalisation norm_;
};

}  // namespace tanhexp
