// group_norm: f(GroupNorm(x) + residual), and the op for its statistics.

#include "entry.h"
#include "ops/norm_call.h"

namespace tanhexp::group_norm {
namespace {

bool valid_groups(const Tensor& x, int64_t groups) {
  return is_floating_array(x) && x.dim() >= 2 && groups > 0 && x.size(1) % groups == 0;
}

// Each has shape (samples, groups).
std::tuple<Tensor, Tensor> moments(const Tensor& x, int64_t groups) {
  require(valid_groups(x, groups));
  at::DimVector sizes(x.sizes()), strides(x.strides());
  const int64_t group_size = x.size(1) / groups;
  sizes[1] = group_size;
  sizes.insert(sizes.begin() + 1, groups);
  strides.insert(strides.begin() + 1, group_size * x.stride(1));
  return moments_of(x.as_strided(sizes, strides), /*per_sample=*/true);
}

// Holds the flat statistics, which the call reads.
struct CheckedCall {
  CheckedCall(const NormArguments& given, const Tensor& mean, const Tensor& var, double eps, int64_t groups)
      : flat_mean(flat(given, mean, groups)),
        flat_var(flat(given, var, groups)),
        call(given, flat_mean, flat_var, eps, groups) {}

  static Tensor flat(const NormArguments& given, const Tensor& statistic, int64_t groups) {
    const Tensor& x = given.x;
    require(given.valid() && valid_groups(x, groups) && goes_with(statistic, x) &&
            statistic.sizes() == at::IntArrayRef{x.size(0), groups});
    return statistic.flatten();
  }

  const Tensor flat_mean, flat_var;
  NormCall call;
};

Tensor forward(const Tensor& x, const OptionalTensor& alpha, const OptionalTensor& a,
               const OptionalTensor& weight, const OptionalTensor& bias, const OptionalTensor& residual,
               const Tensor& mean, const Tensor& var, double alpha_value, double a_value, double eps,
               int64_t groups) {
  const NormArguments given{x, {alpha, a, alpha_value, a_value}, weight, bias, residual};
  return CheckedCall(given, mean, var, eps, groups).call.forward();
}

Gradients backward(const Tensor& grad, const Tensor& x, const OptionalTensor& alpha, const OptionalTensor& a,
                   const OptionalTensor& weight, const OptionalTensor& bias, const OptionalTensor& residual,
                   const Tensor& mean, const Tensor& var, double alpha_value, double a_value, double eps,
                   int64_t groups, Wanted wanted) {
  CheckedCall checked({x, {alpha, a, alpha_value, a_value}, weight, bias, residual}, mean, var, eps, groups);
  c10::SmallVector<Tensor, 2> of_groups;  // Kept until the second pass has read them.
  const auto weighted_over_groups = [&](const Tensor& of_channels) {
    const Tensor weighted = present(weight) ? of_channels.mul(weight->to(of_channels.dtype())) : of_channels;
    of_groups.push_back(weighted.view({x.size(0) * groups, -1}).sum(1));
    return checked.call.channels().value(of_groups.back());
  };
  return checked.call.backward(
      grad, wanted, true, [&](const Tensor& dz_sum, const Tensor& dz_normalised_sum) {
        return ThroughStatistics{weighted_over_groups(dz_sum), weighted_over_groups(dz_normalised_sum),
                                 /*weight=*/{nullptr, 0, 1}, static_cast<double>(x.numel() / mean.numel())};
      });
}

py::object entry(py::handle x_, py::handle alpha_, py::handle a_, py::handle residual_, py::handle groups_,
                 py::handle weight_, py::handle bias_, py::handle eps_) {
  HANDLE_TH_ERRORS
  static const auto moments_op = find_op("group_moments"), op = find_op("group_norm");
  Parser parse;
  const Tensor x = parse.input(x_);
  const auto [alpha, alpha_value] = parse.coefficient(alpha_);
  const auto [a, a_value] = parse.coefficient(a_);
  const OptionalTensor residual = parse.tensor(residual_), weight = parse.tensor(weight_);
  const OptionalTensor bias = parse.tensor(bias_);
  const int64_t groups = parse.integer(groups_);
  const double eps = parse.number(eps_);
  if (!parse.plain() || !NormArguments{x, {alpha, a, alpha_value, a_value}, weight, bias, residual}.valid() ||
      !valid_groups(x, groups) || eps < 0) {
    return py::none();
  }
  const Stack moments = call(moments_op, x, groups);
  return result_of(call(op, x, alpha, a, weight, bias, residual, moments[0], moments[1], alpha_value, a_value,
                        eps, groups));
  END_HANDLE_TH_ERRORS_PYBIND
}

const Registration registration([](Registry& registry) {
  registry.op("group_moments", Autograd::kIgnore, TORCH_FN(moments));
  registry.op("group_norm", Autograd::kRecord, TORCH_FN(forward));
  registry.op("group_norm_backward", Autograd::kUseComposite, TORCH_FN(backward));
  registry.entry("group_norm", &entry);
});

}  // namespace
}  // namespace tanhexp::group_norm
