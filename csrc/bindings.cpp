// The eager entry points, which reach the dispatcher faster than torch.ops does. Each returns None,
// having done nothing, unless its arguments are valid plain tensors and numbers on a device with kernels.

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include "arguments.h"
#include "find_op.h"

namespace tanhexp {
namespace {

namespace py = pybind11;
using torch::jit::Stack;

#ifdef TANHEXP_WITH_CUDA
constexpr bool kWithCuda = true;
#else
constexpr bool kWithCuda = false;
#endif

// Converts Python arguments, and remembers whether all of them were plain.
class Parser {
 public:
  bool plain() const { return plain_; }

  OptionalTensor tensor(py::handle object) {
    if (THPVariable_CheckExact(object.ptr())) return THPVariable_Unpack(object.ptr());
    plain_ &= object.is_none();
    return std::nullopt;
  }

  Tensor input(py::handle object) {
    Tensor x = tensor(object).value_or(Tensor());
    plain_ &= x.defined() && (x.is_cpu() || (kWithCuda && x.is_cuda()));
    return x;
  }

  int64_t integer(py::handle object) {
    int overflow = 1;
    const int64_t value =
        PyLong_Check(object.ptr()) ? PyLong_AsLongLongAndOverflow(object.ptr(), &overflow) : 0;
    plain_ &= overflow == 0;
    return value;
  }

  double number(py::handle object) {
    return PyFloat_Check(object.ptr()) ? PyFloat_AS_DOUBLE(object.ptr())
                                       : static_cast<double>(integer(object));
  }

  bool flag(py::handle object) { return integer(object) != 0; }

  std::pair<OptionalTensor, double> coefficient(py::handle object) {
    if (THPVariable_CheckExact(object.ptr())) return {tensor(object), 0.0};
    return {std::nullopt, number(object)};
  }

 private:
  // A trace should hold the reference's ops, not a split into ours.
  bool plain_ = !c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer);
};

template <class... Arguments>
Stack call(const c10::OperatorHandle& op, const Arguments&... arguments) {
  py::gil_scoped_release no_gil;
  Stack stack;
  stack.reserve(sizeof...(arguments));
  (stack.emplace_back(arguments), ...);
  op.callBoxed(stack);
  return stack;
}

py::object result_of(const Stack& stack) {
  PyObject* y = THPVariable_Wrap(stack[0].toTensor());
  if (!y) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(y);
}

py::object tanhexp(py::handle x_, py::handle alpha_, py::handle a_, py::handle bias_, py::handle dim_,
                   py::handle inplace_) {
  HANDLE_TH_ERRORS
  static const auto op = find_op("tanhexp_cuda::tanhexp"), inplace_op = find_op("tanhexp_cuda::tanhexp_");
  Parser parse;
  const Tensor x = parse.input(x_);
  const auto [alpha, alpha_value] = parse.coefficient(alpha_);
  const auto [a, a_value] = parse.coefficient(a_);
  const OptionalTensor bias = parse.tensor(bias_);
  const int64_t dim = parse.integer(dim_);
  const bool inplace = parse.flag(inplace_);
  if (!parse.plain() || !valid_tanhexp(x, alpha, a, bias, dim)) return py::none();
  const Stack stack = call(inplace ? inplace_op : op, x, alpha, a, bias, alpha_value, a_value, dim);
  return inplace ? py::reinterpret_borrow<py::object>(x_) : result_of(stack);
  END_HANDLE_TH_ERRORS_PYBIND
}

py::object glu(py::handle gate_, py::handle alpha_, py::handle a_, py::handle up_) {
  HANDLE_TH_ERRORS
  static const auto op = find_op("tanhexp_cuda::glu");
  Parser parse;
  const Tensor gate = parse.input(gate_);
  const auto [alpha, alpha_value] = parse.coefficient(alpha_);
  const auto [a, a_value] = parse.coefficient(a_);
  const OptionalTensor up = parse.tensor(up_);
  if (!parse.plain() || !valid_glu(gate, alpha, a, up)) return py::none();
  return result_of(call(op, gate, alpha, a, up, alpha_value, a_value));
  END_HANDLE_TH_ERRORS_PYBIND
}

py::object batch_norm(py::handle x_, py::handle alpha_, py::handle a_, py::handle residual_,
                      py::handle running_mean_, py::handle running_var_, py::handle weight_, py::handle bias_,
                      py::handle training_, py::handle momentum_, py::handle eps_) {
  HANDLE_TH_ERRORS
  static const auto moments_op = find_op("tanhexp_cuda::batch_moments"),
                    op = find_op("tanhexp_cuda::batch_norm");
  Parser parse;
  const Tensor x = parse.input(x_);
  const auto [alpha, alpha_value] = parse.coefficient(alpha_);
  const auto [a, a_value] = parse.coefficient(a_);
  const OptionalTensor residual = parse.tensor(residual_), weight = parse.tensor(weight_);
  const OptionalTensor bias = parse.tensor(bias_);
  OptionalTensor mean = parse.tensor(running_mean_), var = parse.tensor(running_var_);
  const bool training = parse.flag(training_);
  const double momentum = parse.number(momentum_), eps = parse.number(eps_);
  if (!parse.plain() || !valid_batch_norm(x, alpha, a, weight, bias, residual, mean, var) || eps <= 0 ||
      (training ? !has_variance(x) : !mean) || (mean && (mean->requires_grad() || var->requires_grad()))) {
    return py::none();
  }
  if (training) {
    const Stack moments = call(moments_op, x, mean, var, momentum);
    mean = moments[0].toTensor();
    var = moments[1].toTensor();
  }
  return result_of(
      call(op, x, alpha, a, weight, bias, residual, mean, var, alpha_value, a_value, eps, training));
  END_HANDLE_TH_ERRORS_PYBIND
}

}  // namespace
}  // namespace tanhexp

PYBIND11_MODULE(_kernels, module) {
  module.def("tanhexp", &tanhexp::tanhexp);
  module.def("glu", &tanhexp::glu);
  module.def("batch_norm", &tanhexp::batch_norm);
}
