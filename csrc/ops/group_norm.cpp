// group_norm: f(GroupNorm(x) + residual), and the op for its statistics.

#include "entry.h"
#include "ops/norm_call.h"

namespace tanhexp::group_norm {
namespace {

bool valid_groups(const Tensor& x, int64_t groups) {
  return is_floating_array(x) && x.dim() >= 2 && groups > 0 && x.size(1) % groups == 0;
}

// The mean and the variance both have shape (samples, groups).
std::tuple<Tensor, Tensor> moments(const Tensor& x, int64_t groups) {
  require(valid_groups(x, groups));
  at::DimVector sizes(x.sizes()), strides(x.strides());
  const int64_t group_size = x.size(1) / groups;
  sizes[1] = group_size;
  sizes.insert(sizes.begin() + 1, groups);
  strides.insert(strides.begin() + 1, group_size * x.stride(1));
  return moments_of(x.as_strided(sizes, strides), /*per_sample=*/true);
}

NormCall checked_call(const NormArguments& given, const Tensor& mean, const Tensor& var, double eps,
                      int64_t groups) {
  const Tensor& x = given.x;
  const auto valid = [&](const Tensor& statistic) {
    return goes_with(statistic, x) && statistic.sizes() == at::IntArrayRef{x.size(0), groups};
  };
  require(given.valid() && valid_groups(x, groups) && valid(mean) && valid(var));
  return NormCall(given, mean, var, eps, groups);
}

Tensor forward(const Tensor& x, const OptionalTensor& alpha, const OptionalTensor& a,
               const OptionalTensor& weight, const OptionalTensor& bias, const OptionalTensor& residual,
               const Tensor& mean, const Tensor& var, double alpha_value, double a_value, double eps,
               int64_t groups) {
  const NormArguments given{x, {alpha, a, alpha_value, a_value}, weight, bias, residual};
  return checked_call(given, mean, var, eps, groups).forward();
}

Gradients backward(const Tensor& grad, const Tensor& x, const OptionalTensor& alpha, const OptionalTensor& a,
                   const OptionalTensor& weight, const OptionalTensor& bias, const OptionalTensor& residual,
                   const Tensor& mean, const Tensor& var, double alpha_value, double a_value, double eps,
                   int64_t groups, Wanted wanted) {
  const NormArguments given{x, {alpha, a, alpha_value, a_value}, weight, bias, residual};
  return checked_call(given, mean, var, eps, groups).backward(grad, wanted, /*own_statistics=*/true);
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
