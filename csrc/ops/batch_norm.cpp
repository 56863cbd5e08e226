// batch_norm: f(BatchNorm(x) + residual), and the ops for its statistics.

#include <ATen/MemoryOverlap.h>

#include "entry.h"
#include "ops/norm_call.h"

namespace tanhexp::batch_norm {
namespace {

bool valid_pair(const Tensor& x, const OptionalTensor& mean, const OptionalTensor& var) {
  return is_floating_array(x) && x.dim() >= 2 && present(mean) == present(var) &&
         valid_per_channel(mean, x, x.size(1)) && valid_per_channel(var, x, x.size(1));
}

bool has_variance(const Tensor& x) { return x.numel() == 0 || x.numel() > x.size(1); }

// Like native BatchNorm, this op leaves the running statistics' version counters alone. An earlier native
// call of the same layer saved the statistics, and that call's backward would refuse to run.
std::tuple<Tensor, Tensor> moments(const Tensor& x, const OptionalTensor& running_mean,
                                   const OptionalTensor& running_var, double momentum) {
  require(valid_pair(x, running_mean, running_var));
  if (present(running_mean)) {
    require(has_variance(x));
    at::assert_no_internal_overlap(*running_mean);
    at::assert_no_internal_overlap(*running_var);
  }
  return moments_of(x, /*per_sample=*/false, running_mean, running_var, momentum);
}

NormCall checked_call(const NormArguments& given, const Tensor& mean, const Tensor& var, double eps) {
  require(given.valid() && valid_pair(given.x, mean, var));
  return NormCall(given, mean, var, eps);
}

Tensor forward(const Tensor& x, const OptionalTensor& alpha, const OptionalTensor& a,
               const OptionalTensor& weight, const OptionalTensor& bias, const OptionalTensor& residual,
               const Tensor& mean, const Tensor& var, double alpha_value, double a_value, double eps,
               bool /*training*/) {
  return checked_call({x, {alpha, a, alpha_value, a_value}, weight, bias, residual}, mean, var, eps)
      .forward();
}

Gradients backward(const Tensor& grad, const Tensor& x, const OptionalTensor& alpha, const OptionalTensor& a,
                   const OptionalTensor& weight, const OptionalTensor& bias, const OptionalTensor& residual,
                   const Tensor& mean, const Tensor& var, double alpha_value, double a_value, double eps,
                   bool training, Wanted wanted) {
  return checked_call({x, {alpha, a, alpha_value, a_value}, weight, bias, residual}, mean, var, eps)
      .backward(grad, wanted, /*own_statistics=*/training);
}

// The second pass of a training backward alone, for a batch that spans several processes. The op takes the
// whole batch's means of dz and of dz * normalised x. `incoming` is dz if there was a residual, or else y's
// gradient.
Tensor input_gradient(const Tensor& x, const OptionalTensor& alpha, const OptionalTensor& a,
                      const OptionalTensor& weight, const OptionalTensor& bias, const Tensor& incoming,
                      const Tensor& mean, const Tensor& var, const Tensor& dz_mean,
                      const Tensor& dz_normalised_mean, double alpha_value, double a_value, double eps,
                      bool is_dz) {
  const OptionalTensor no_residual;
  NormCall call =
      checked_call({x, {alpha, a, alpha_value, a_value}, weight, bias, no_residual}, mean, var, eps);
  require(valid_full_size(incoming, x) && valid_pair(x, dz_mean, dz_normalised_mean));
  const ThroughStatistics through{call.channels().value(dz_mean), call.channels().value(dz_normalised_mean),
                                  /*is_weighted=*/false, /*count=*/1};
  Tensor dx = allocate_like(x);
  is_dz ? call.dx_from_dz(dx, incoming, through, /*is_scaled=*/false)
        : call.dx_from_grad(dx, incoming, through);
  return dx;
}

py::object entry(py::handle x_, py::handle alpha_, py::handle a_, py::handle residual_,
                 py::handle running_mean_, py::handle running_var_, py::handle weight_, py::handle bias_,
                 py::handle training_, py::handle momentum_, py::handle eps_) {
  HANDLE_TH_ERRORS
  static const auto moments_op = find_op("batch_moments"), op = find_op("batch_norm");
  Parser parse;
  const Tensor x = parse.input(x_);
  const auto [alpha, alpha_value] = parse.coefficient(alpha_);
  const auto [a, a_value] = parse.coefficient(a_);
  const OptionalTensor residual = parse.tensor(residual_), weight = parse.tensor(weight_);
  const OptionalTensor bias = parse.tensor(bias_);
  OptionalTensor mean = parse.tensor(running_mean_), var = parse.tensor(running_var_);
  const bool training = parse.flag(training_);
  const double momentum = parse.number(momentum_), eps = parse.number(eps_);
  if (!parse.plain() || !NormArguments{x, {alpha, a, alpha_value, a_value}, weight, bias, residual}.valid() ||
      !valid_pair(x, mean, var) || eps <= 0 || (training ? !has_variance(x) : !mean) ||
      (mean && (mean->requires_grad() || var->requires_grad()))) {
    return py::none();
  }
  if (training) {
    const Stack moments = call(moments_op, x, mean, var, momentum);
    mean = moments[0].toTensor();
    var = moments[1].toTensor();
  } else if (at::GradMode::is_enabled()) {
    // Running statistics may be updated before backward, and no version counter would tell.
    mean = mean->clone();
    var = var->clone();
  }
  return result_of(
      call(op, x, alpha, a, weight, bias, residual, mean, var, alpha_value, a_value, eps, training));
  END_HANDLE_TH_ERRORS_PYBIND
}

const Registration registration([](Registry& registry) {
  registry.op("batch_moments", Autograd::kIgnore, TORCH_FN(moments));
  registry.op("batch_norm", Autograd::kRecord, TORCH_FN(forward));
  registry.op("batch_norm_backward", Autograd::kUseComposite, TORCH_FN(backward));
  registry.op("batch_norm_input_gradient", Autograd::kIgnore, TORCH_FN(input_gradient));
  registry.entry("batch_norm", &entry);
});

}  // namespace
}  // namespace tanhexp::batch_norm
