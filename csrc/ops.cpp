// The CPU and CUDA kernels of the ops that _ops.py defines: check, allocate, and run the passes.

#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/OpMathType.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>
#include <torch/library.h>

#include "layout.h"

namespace tanhexp {
namespace {

using Wanted = const c10::List<bool>&;
using Gradients = std::vector<Tensor>;

void require(bool valid) {
  TORCH_CHECK_VALUE(valid, "tanhexp_cuda: the op's tensors disagree in dtype, device or shape. ",
                    "The public functions say which one, and what was expected.");
}

void require_gradient(const Tensor& grad, const Tensor& y, Wanted wanted, size_t tensor_count) {
  require(valid_full_size(grad, y) && wanted.size() == tensor_count);
}

// at::empty_like, with fewer trips through the dispatcher.
Tensor allocate_like(const Tensor& x) {
  if (!x.is_non_overlapping_and_dense()) return at::empty_like(x);
  if (x.is_cpu()) return at::detail::empty_strided_cpu(x.sizes(), x.strides(), x.scalar_type());
  return at::empty_strided(x.sizes(), x.strides(), x.options());
}

Tensor allocate_like_if(bool wanted, const Tensor& x) { return wanted ? allocate_like(x) : Tensor(); }

Gradients defined_only(std::initializer_list<Tensor> gradients) {
  Gradients defined;
  std::copy_if(gradients.begin(), gradients.end(), std::back_inserter(defined),
               std::mem_fn(&Tensor::defined));
  return defined;
}

// A Problem's per-channel side: keeps its values alive in the arithmetic type, and holds its totals.
class Channels {
 public:
  Channels(const Tensor& x, int64_t dim) : x_(x), dim_(dim), real_(at::toOpMathType(x.scalar_type())) {}

  ChannelValue value(const OptionalTensor& t, double number_if_absent) {
    if (!present(t)) return {nullptr, 0, number_if_absent};
    // An in-place kernel must not overwrite values that it has yet to read.
    const bool copy = t->scalar_type() != real_ || t->is_alias_of(x_);
    const Tensor& values = copy ? converted_.emplace_back(t->to(real_, false, true)) : *t;
    TORCH_CHECK(values.const_data_ptr() || t->numel() == 0, "tanhexp_cuda: a parameter's storage was freed");
    if (t->numel() == 1) return {values.const_data_ptr(), 0, 0};
    per_channel_ = true;
    return {values.const_data_ptr(), values.stride(0), 0};
  }

  void span_channels() { per_channel_ = true; }
  std::optional<int64_t> dim() const { return per_channel_ ? std::optional(dim_) : std::nullopt; }

  // Call this after every value(), which settles how many channels there are.
  Tensor total(bool wanted, void*& slot) const {
    if (!wanted) return {};
    Tensor total = at::empty({per_channel_ ? x_.size(dim_) : 1}, x_.options().dtype(real_));
    if (x_.numel() == 0) total.zero_();
    slot = total.mutable_data_ptr();
    return total;
  }

 private:
  const Tensor& x_;
  int64_t dim_;
  at::ScalarType real_;
  bool per_channel_ = false;
  c10::SmallVector<Tensor, 4> converted_;
};

Tensor as_gradient_of(const OptionalTensor& parameter, Tensor total) {
  if (!total.defined()) return total;
  if (parameter->numel() != total.numel()) total = total.sum(0, /*keepdim=*/true);
  if (parameter->dim() != 1) total = total.view(parameter->sizes());
  return total.scalar_type() == parameter->scalar_type() ? total : total.to(parameter->scalar_type());
}

// What every op shares: a fusion around the formula, with its alpha and a.
class Call {
 public:
  Call(Fusion fusion, const Tensor& x, int64_t dim, const OptionalTensor& alpha, const OptionalTensor& a,
       double alpha_value, double a_value)
      : channels(x, dim), alpha_(alpha), a_(a) {
    problem.fusion = fusion;
    problem.alpha = channels.value(alpha, alpha_value);
    problem.a = channels.value(a, a_value);
  }

  void run(Stage stage, at::TensorList inputs, at::TensorList outputs) {
    problem.stage = stage;
    run_pass(problem, channels.dim(), inputs, outputs);
  }

  // Returns dalpha and da, whose totals follow the fusion's own.
  std::pair<Tensor, Tensor> run_backward(Wanted wanted, int fusion_sums, at::TensorList inputs,
                                         at::TensorList outputs) {
    const Tensor dalpha = channels.total(wanted[1] && present(alpha_), problem.totals[fusion_sums]);
    const Tensor da = channels.total(wanted[2] && present(a_), problem.totals[fusion_sums + 1]);
    run(dalpha.defined() || da.defined() ? Stage::kLearningBackward : Stage::kBackward, inputs, outputs);
    return {as_gradient_of(alpha_, dalpha), as_gradient_of(a_, da)};
  }

  Problem problem{};
  Channels channels;

 private:
  const OptionalTensor &alpha_, &a_;
};

Call tanhexp_call(const Tensor& x, const OptionalTensor& alpha, const OptionalTensor& a,
                  const OptionalTensor& bias, double alpha_value, double a_value, int64_t dim) {
  require(valid_tanhexp(x, alpha, a, bias, dim));
  Call call(present(bias) ? Fusion::kBias : Fusion::kNone, x, dim, alpha, a, alpha_value, a_value);
  call.problem.bias = call.channels.value(bias, 0);
  return call;
}

Tensor tanhexp_forward(const Tensor& x, const OptionalTensor& alpha, const OptionalTensor& a,
                       const OptionalTensor& bias, double alpha_value, double a_value, int64_t dim) {
  Call call = tanhexp_call(x, alpha, a, bias, alpha_value, a_value, dim);
  Tensor y = allocate_like(x);
  call.run(Stage::kForward, x, y);
  return y;
}

void tanhexp_inplace(const Tensor& x, const OptionalTensor& alpha, const OptionalTensor& a,
                     const OptionalTensor& bias, double alpha_value, double a_value, int64_t dim) {
  Call call = tanhexp_call(x, alpha, a, bias, alpha_value, a_value, dim);
  at::assert_no_internal_overlap(x);
  x.unsafeGetTensorImpl()->bump_version();
  x.mutable_data_ptr();  // A copy-on-write tensor gets its own memory before it is read.
  call.run(Stage::kForward, x, x);
}

Gradients tanhexp_backward(const Tensor& grad, const Tensor& x, const OptionalTensor& alpha,
                           const OptionalTensor& a, const OptionalTensor& bias, double alpha_value,
                           double a_value, int64_t dim, Wanted wanted) {
  Call call = tanhexp_call(x, alpha, a, bias, alpha_value, a_value, dim);
  require_gradient(grad, x, wanted, 4);
  const Tensor dx = allocate_like_if(wanted[0], x);
  const Tensor dbias = call.channels.total(wanted[3] && present(bias), call.problem.totals[0]);
  const auto [dalpha, da] = call.run_backward(wanted, present(bias), {x, grad}, dx);
  return defined_only({dx, dalpha, da, as_gradient_of(bias, dbias)});
}

using Halves = std::array<Tensor, 2>;

Halves halves(const Tensor& packed) {
  if (!packed.defined()) return {};
  at::DimVector sizes(packed.sizes());
  const int64_t second = (sizes.back() /= 2) * packed.stride(-1);
  return {packed.as_strided(sizes, packed.strides()),
          packed.as_strided(sizes, packed.strides(), packed.storage_offset() + second)};
}

Halves gate_and_up(const Tensor& gate, const OptionalTensor& alpha, const OptionalTensor& a,
                   const OptionalTensor& up) {
  require(valid_glu(gate, alpha, a, up));
  return present(up) ? Halves{gate, *up} : halves(gate);
}

Tensor glu_forward(const Tensor& gate, const OptionalTensor& alpha, const OptionalTensor& a,
                   const OptionalTensor& up, double alpha_value, double a_value) {
  const Halves in = gate_and_up(gate, alpha, a, up);
  Tensor y = allocate_like(in[0]);
  Call(Fusion::kGate, in[0], -1, alpha, a, alpha_value, a_value).run(Stage::kForward, in, y);
  return y;
}

Gradients glu_backward(const Tensor& grad, const Tensor& gate, const OptionalTensor& alpha,
                       const OptionalTensor& a, const OptionalTensor& up, double alpha_value, double a_value,
                       Wanted wanted) {
  const Halves in = gate_and_up(gate, alpha, a, up);
  require_gradient(grad, in[0], wanted, 4);
  const Tensor dgate = allocate_like_if(wanted[0], gate),
               dup = allocate_like_if(wanted[3] && present(up), gate);
  Call call(Fusion::kGate, in[0], -1, alpha, a, alpha_value, a_value);
  const auto [dalpha, da] =
      call.run_backward(wanted, 0, {in[0], in[1], grad}, present(up) ? Halves{dgate, dup} : halves(dgate));
  return defined_only({dgate, dalpha, da, dup});
}

// Like native BatchNorm, this leaves the running statistics' version counters alone: an earlier
// native call of the same layer saved them, and its backward would refuse to run.
std::tuple<Tensor, Tensor> batch_moments(const Tensor& x, const OptionalTensor& running_mean,
                                         const OptionalTensor& running_var, double momentum) {
  require(valid_statistics(x, running_mean, running_var) && has_variance(x));
  Channels channels(x, 1);
  channels.span_channels();
  Problem problem{};
  problem.stage = Stage::kMoments;
  problem.momentum = momentum;
  Tensor mean = channels.total(true, problem.totals[0]), var = channels.total(true, problem.totals[1]);
  const auto updatable = [&](const OptionalTensor& running, void*& slot) {
    if (!present(running)) return Tensor();
    Tensor t = running->to(mean.scalar_type()).contiguous();
    slot = t.mutable_data_ptr();
    return t;
  };
  const Tensor new_mean = updatable(running_mean, problem.running_mean);
  const Tensor new_var = updatable(running_var, problem.running_var);
  run_pass(problem, channels.dim(), x, {});
  if (new_mean.defined() && !new_mean.is_same(*running_mean)) running_mean->copy_(new_mean);
  if (new_var.defined() && !new_var.is_same(*running_var)) running_var->copy_(new_var);
  return {std::move(mean), std::move(var)};
}

Call batch_norm_call(const Tensor& x, const OptionalTensor& alpha, const OptionalTensor& a,
                     const OptionalTensor& weight, const OptionalTensor& bias, const OptionalTensor& residual,
                     const Tensor& mean, const Tensor& var, double alpha_value, double a_value, double eps) {
  require(valid_batch_norm(x, alpha, a, weight, bias, residual, mean, var));
  Call call(present(residual) ? Fusion::kNormResidual : Fusion::kNorm, x, 1, alpha, a, alpha_value, a_value);
  call.problem.weight = call.channels.value(weight, 1);
  call.problem.bias = call.channels.value(bias, 0);
  call.problem.mean = call.channels.value(mean, 0);
  call.problem.var = call.channels.value(var, 1);
  call.problem.eps = eps;
  return call;
}

Tensor batch_norm_forward(const Tensor& x, const OptionalTensor& alpha, const OptionalTensor& a,
                          const OptionalTensor& weight, const OptionalTensor& bias,
                          const OptionalTensor& residual, const Tensor& mean, const Tensor& var,
                          double alpha_value, double a_value, double eps, bool /*training*/) {
  Call call = batch_norm_call(x, alpha, a, weight, bias, residual, mean, var, alpha_value, a_value, eps);
  Tensor y = allocate_like(x);
  if (present(residual)) {
    call.run(Stage::kForward, {x, *residual}, y);
  } else {
    call.run(Stage::kForward, x, y);
  }
  return y;
}

Gradients batch_norm_backward(const Tensor& grad, const Tensor& x, const OptionalTensor& alpha,
                              const OptionalTensor& a, const OptionalTensor& weight,
                              const OptionalTensor& bias, const OptionalTensor& residual, const Tensor& mean,
                              const Tensor& var, double alpha_value, double a_value, double eps,
                              bool training, Wanted wanted) {
  Call call = batch_norm_call(x, alpha, a, weight, bias, residual, mean, var, alpha_value, a_value, eps);
  require_gradient(grad, x, wanted, 8);
  const bool two_passes = training && wanted[0];
  const bool wants_weight = wanted[3] && present(weight), wants_bias = wanted[4] && present(bias);
  const Tensor dx = allocate_like_if(wanted[0], x),
               dresidual = allocate_like_if(wanted[5] && present(residual), x);
  const Tensor dbias = call.channels.total(wants_bias || two_passes, call.problem.totals[0]);
  const Tensor dweight = call.channels.total(wants_weight || two_passes, call.problem.totals[1]);

  // The second pass reads dz back where that is cheaper than computing it again: it spares a read of
  // the residual, and on the CPU arithmetic costs more than memory. If nobody wants dz, it waits in dx.
  const bool reads_dz = two_passes && (present(residual) || x.is_cpu());
  const Tensor& dz = reads_dz && !dresidual.defined() ? dx : dresidual;
  const std::array outputs{two_passes ? Tensor() : dx, dz};
  const auto [dalpha, da] = present(residual) ? call.run_backward(wanted, 2, {x, *residual, grad}, outputs)
                                              : call.run_backward(wanted, 2, {x, grad}, outputs);
  if (two_passes) {
    call.problem.dbias = call.channels.value(dbias, 0);
    call.problem.dweight = call.channels.value(dweight, 0);
    call.run(reads_dz ? Stage::kNormDxFromDz : Stage::kNormDxFromGrad, {x, reads_dz ? dz : grad}, dx);
  }
  return defined_only({dx, dalpha, da, wants_weight ? as_gradient_of(weight, dweight) : Tensor(),
                       wants_bias ? as_gradient_of(bias, dbias) : Tensor(), dresidual});
}

void register_kernels(torch::Library& library) {
  library.impl("tanhexp", TORCH_FN(tanhexp_forward));
  library.impl("tanhexp_", TORCH_FN(tanhexp_inplace));
  library.impl("tanhexp_backward", TORCH_FN(tanhexp_backward));
  library.impl("glu", TORCH_FN(glu_forward));
  library.impl("glu_backward", TORCH_FN(glu_backward));
  library.impl("batch_moments", TORCH_FN(batch_moments));
  library.impl("batch_norm", TORCH_FN(batch_norm_forward));
  library.impl("batch_norm_backward", TORCH_FN(batch_norm_backward));
}

TORCH_LIBRARY_IMPL(tanhexp_cuda, CPU, library) { register_kernels(library); }
#ifdef TANHEXP_WITH_CUDA
TORCH_LIBRARY_IMPL(tanhexp_cuda, CUDA, library) { register_kernels(library); }
#endif

}  // namespace
}  // namespace tanhexp
