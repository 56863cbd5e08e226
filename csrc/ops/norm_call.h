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

// The mean and biased variance of each channel of x, over the whole batch or in each sample. Any running
// statistics are updated where they lie.
inline std::tuple<Tensor, Tensor> moments_of(const Tensor& x, bool per_sample,
                                             const OptionalTensor& running_mean = {},
                                             const OptionalTensor& running_var = {}, double momentum = 0) {
  Channels channels(x, 1);
  channels.span_channels();
  if (per_sample) channels.span_samples();
  Tensor mean = channels.allocate_totals(), var = channels.allocate_totals();
  Totals totals{Total{mean.mutable_data_ptr()}, Total{var.mutable_data_ptr()}};
  // Asking to write comes before reading, since it moves the data of a copy-on-write tensor.
  if (present(running_mean)) {
    totals[2].rounded = output_to(*running_mean);
    totals[3].rounded = output_to(*running_var);
  }
  const Moments pass{channels.value(running_mean), channels.value(running_var), momentum};
  run_pass(pass, channels.axes(), x, {}, totals);
  return {std::move(mean), std::move(var)};
}

class NormCall {
 public:
  // `mean` and `var` have a value for each channel, or with `groups` for each group of each sample.
  NormCall(const NormArguments& given, const Tensor& mean, const Tensor& var, double eps,
           std::optional<int64_t> groups = {})
      : given_(given), call_(given.x, 1, given.coefficients) {
    Channels& channels = call_.channels;
    channels.span_channels();
    if (groups) channels.span_samples(given.x.size(1) / *groups);
    norm_ = {channels.value(given.weight, 1), channels.value(given.bias), channels.value(mean),
             channels.value(var), eps};
  }

  Channels& channels() { return call_.channels; }

  Tensor forward() const {
    const Tensor& x = given_.x;
    Tensor y = allocate_like(x);
    present(given_.residual) ? call_.forward(Norm<true>{{}, norm_}, {x, *given_.residual}, y)
                             : call_.forward(Norm<false>{{}, norm_}, x, y);
    return y;
  }

  // If the statistics are x's own, dx takes a second pass, which needs the sums of the first.
  Gradients backward(const Tensor& grad, Wanted wanted, bool own_statistics) const {
    using At = NormArguments;
    const Tensor& x = given_.x;
    require_gradient(grad, x, wanted, At::kCount);
    TORCH_CHECK_VALUE(!wanted[At::kMean] && !wanted[At::kVar], "mean and var must not require grad");
    const bool has_residual = present(given_.residual);
    const bool two_passes = own_statistics && wanted[At::kX] && x.numel() > 0;
    const Tensor dx = allocate_like_if(wanted[At::kX], x);
    const Tensor dresidual = allocate_like_if(wanted[At::kResidual] && has_residual, x);
    Sums sums(call_.channels);
    const Tensor dbias = sums.gradient(0, given_.bias, wanted[At::kBias]);
    const Tensor dweight = sums.gradient(1, given_.weight, wanted[At::kWeight]);
    const ThroughStatistics through = two_passes ? through_statistics(sums) : ThroughStatistics{};

    // The second pass reads dz back where that is cheaper than computing dz again, as it always is when it
    // spares a read of the residual. If nobody wants dz, the memory of dx holds dz in between.
    const bool reads_dz = two_passes && (has_residual || !traits_of(x).prefers_recomputing);
    const Tensor& dz = reads_dz && !dresidual.defined() ? dx : dresidual;
    const bool writes_dx = dx.defined() && (!two_passes || (reads_dz && !has_residual));
    const auto first_pass = [&](auto fused, at::TensorList inputs, at::TensorList outputs) {
      fused.norm = norm_;
      return call_.backward(fused, wanted, inputs, outputs, sums);
    };
    const auto [dalpha, da] =
        has_residual ? writes_dx ? first_pass(Norm<true, true>{}, {x, *given_.residual, grad}, {dz, dx})
                                 : first_pass(Norm<true>{}, {x, *given_.residual, grad}, dz)
        : writes_dx  ? first_pass(Norm<false, true>{}, {x, grad}, dx)
                     : first_pass(Norm<false>{}, {x, grad}, {});
    if (two_passes) {
      reads_dz ? dx_from_dz(dx, dz, through, /*is_scaled=*/writes_dx) : dx_from_grad(dx, grad, through);
    }
    return defined_only({dx, dalpha, da, dweight, dbias, dresidual});
  }

  void dx_from_dz(const Tensor& dx, const Tensor& dz, const ThroughStatistics& through,
                  bool is_scaled) const {
    run_pass(NormDxFromDz{norm_, through, is_scaled}, call_.channels.axes(), {given_.x, dz}, dx);
  }

  void dx_from_grad(const Tensor& dx, const Tensor& grad, const ThroughStatistics& through) const {
    const NormDxFromGrad pass{{call_.coefficients, {{}, norm_}}, through};
    run_pass(pass, call_.channels.axes(), {given_.x, grad}, dx);
  }

 private:
  ThroughStatistics through_statistics(Sums& sums) const {
    const Channels& channels = call_.channels;
    const int64_t group_size = channels.axes().group_size;
    const double count = given_.x.numel() / (channels.samples() * channels.count()) * group_size;
    if (group_size == 1) return {sums.of_channels(0), sums.of_channels(1), /*is_weighted=*/false, count};
    return {sums.of_groups(0, norm_.weight), sums.of_groups(1, norm_.weight), /*is_weighted=*/true, count};
  }

  const NormArguments given_;
  FormulaCall call_;
  Normalisation norm_;
};

}  // namespace tanhexp
