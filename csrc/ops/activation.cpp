// tanhexp: f(x + bias), also in place.

#include <ATen/MemoryOverlap.h>

#include "entry.h"
#include "op_call.h"

namespace tanhexp::activation {
namespace {

bool is_valid(const Tensor& x, const AlphaAndA& coefficients, const OptionalTensor& bias, int64_t dim) {
  if (!is_floating_array(x)) return false;
  const int64_t channels = channels_along(x, dim);
  return coefficients.fit(x, channels) && valid_per_channel(bias, x, channels);
}

void write(const Tensor& y, const Tensor& x, const AlphaAndA& coefficients, const OptionalTensor& bias,
           int64_t dim) {
  FormulaCall call(x, dim, coefficients);
  present(bias) ? call.forward(Bias{{}, call.channels.value(bias)}, x, y) : call.forward(Plain{}, x, y);
}

Tensor forward(const Tensor& x, const OptionalTensor& alpha, const OptionalTensor& a,
               const OptionalTensor& bias, double alpha_value, double a_value, int64_t dim) {
  const AlphaAndA coefficients{alpha, a, alpha_value, a_value};
  require(is_valid(x, coefficients, bias, dim));
  Tensor y = allocate_like(x);
  write(y, x, coefficients, bias, dim);
  return y;
}

void prepare_to_overwrite(const Tensor& x, const AlphaAndA& coefficients, const OptionalTensor& bias,
                          int64_t dim) {
  require(is_valid(x, coefficients, bias, dim));
  at::assert_no_internal_overlap(x);
  x.unsafeGetTensorImpl()->bump_version();
  x.mutable_data_ptr();  // A copy-on-write tensor gets its own memory before it is read.
}

void in_place(const Tensor& x, const OptionalTensor& alpha, const OptionalTensor& a,
              const OptionalTensor& bias, double alpha_value, double a_value, int64_t dim) {
  const AlphaAndA coefficients{alpha, a, alpha_value, a_value};
  prepare_to_overwrite(x, coefficients, bias, dim);
  write(x, x, coefficients, bias, dim);
}

// The CopyingKernel of in_place. The form with a bias is too rare in place to get a pass of its own.
Tensor in_place_and_copy(at::ArrayRef<c10::IValue> arguments) {
  const Tensor& x = arguments[0].toTensor();
  const OptionalTensor alpha = arguments[1].toOptional<Tensor>(), a = arguments[2].toOptional<Tensor>();
  const OptionalTensor bias = arguments[3].toOptional<Tensor>();
  const AlphaAndA coefficients{alpha, a, arguments[4].toDouble(), arguments[5].toDouble()};
  const int64_t dim = arguments[6].toInt();
  prepare_to_overwrite(x, coefficients, bias, dim);
  Tensor copy = allocate_like(x);
  if (present(bias)) {
    copy.copy_(x);
    write(x, x, coefficients, bias, dim);
  } else {
    const FormulaCall call(x, dim, coefficients);
    run_pass(ForwardAndCopy{{{call.coefficients}}}, call.channels.axes(), x, {x, copy});
  }
  return copy;
}

Gradients backward(const Tensor& grad, const Tensor& x, const OptionalTensor& alpha, const OptionalTensor& a,
                   const OptionalTensor& bias, double alpha_value, double a_value, int64_t dim,
                   Wanted wanted) {
  const AlphaAndA coefficients{alpha, a, alpha_value, a_value};
  require(is_valid(x, coefficients, bias, dim));
  require_gradient(grad, x, wanted, 4);
  FormulaCall call(x, dim, coefficients);
  const Bias biased{{}, call.channels.value(bias)};
  Sums sums(call.channels);
  const Tensor dx = allocate_like_if(wanted[0], x), dbias = sums.gradient(0, bias, wanted[3]);
  const auto [dalpha, da] = present(bias) ? call.backward(biased, wanted, {x, grad}, dx, sums)
                                          : call.backward(Plain{}, wanted, {x, grad}, dx, sums);
  return defined_only({dx, dalpha, da, dbias});
}

py::object entry(py::handle x_, py::handle alpha_, py::handle a_, py::handle bias_, py::handle dim_,
                 py::handle inplace_) {
  HANDLE_TH_ERRORS
  static const auto op = find_op("tanhexp"), inplace_op = find_op("tanhexp_");
  Parser parse;
  const Tensor x = parse.input(x_);
  const auto [alpha, alpha_value] = parse.coefficient(alpha_);
  const auto [a, a_value] = parse.coefficient(a_);
  const OptionalTensor bias = parse.tensor(bias_);
  const int64_t dim = parse.integer(dim_);
  const bool inplace = parse.flag(inplace_);
  if (!parse.plain() || !is_valid(x, {alpha, a, alpha_value, a_value}, bias, dim)) return py::none();
  const Stack stack = call(inplace ? inplace_op : op, x, alpha, a, bias, alpha_value, a_value, dim);
  return inplace ? py::reinterpret_borrow<py::object>(x_) : result_of(stack);
  END_HANDLE_TH_ERRORS_PYBIND
}

const Registration registration([](Registry& registry) {
  registry.op("tanhexp", Autograd::kRecord, TORCH_FN(forward));
  registry.op("tanhexp_", Autograd::kRecordInPlace, TORCH_FN(in_place), &in_place_and_copy);
  registry.op("tanhexp_backward", Autograd::kUseComposite, TORCH_FN(backward));
  registry.entry("tanhexp", &entry);
});

}  // namespace
}  // namespace tanhexp::activation
