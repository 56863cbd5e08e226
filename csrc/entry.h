// What the ops' eager entry points share. An entry point reaches the dispatcher faster than torch.ops does.
// It returns None, having done nothing, unless its arguments are valid plain tensors and numbers on a device
// with kernels. Python then checks the call, and routes it.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include "arguments.h"
#include "registry.h"

namespace tanhexp {

namespace py = pybind11;
using torch::jit::Stack;

// A subclass that only carries metadata counts as plain once its __torch_function__ has taken the call and
// passed it on, with the subclasses' overrides switched off. That method then wraps the result.
inline bool is_plain_tensor(py::handle object) {
  if (THPVariable_CheckExact(object.ptr())) return true;
  return at::impl::PythonTorchFunctionTLS::get_disabled_state() != at::impl::ENABLED &&
         THPVariable_Check(object.ptr()) &&
         !THPVariable_Unpack(object.ptr()).unsafeGetTensorImpl()->is_python_dispatch();
}

// Converts Python arguments, and remembers whether all of them were plain.
class Parser {
 public:
  bool plain() const { return plain_; }

  OptionalTensor tensor(py::handle object) {
    if (object.is_none()) return std::nullopt;
    if (!is_plain_tensor(object)) {
      plain_ = false;
      return std::nullopt;
    }
    // torch.func wraps a fake tensor in a plain one. Reading its sizes here would fix them, or raise.
    const Tensor& t = THPVariable_Unpack(object.ptr());
    plain_ &= !t.unsafeGetTensorImpl()->has_symbolic_sizes_strides();
    return t;
  }

  Tensor input(py::handle object) {
    Tensor x = tensor(object).value_or(Tensor());
    plain_ &= x.defined() && (x.is_cpu() || (kWithCuda && x.is_cuda()));
    return x;
  }

  int64_t integer(py::handle object) {
    int overflow = 1;
    const int64_t value =
        PyLong_CheckExact(object.ptr()) ? PyLong_AsLongLongAndOverflow(object.ptr(), &overflow) : 0;
    plain_ &= overflow == 0;
    return value;
  }

  double number(py::handle object) {
    return PyFloat_Check(object.ptr()) ? PyFloat_AS_DOUBLE(object.ptr())
                                       : static_cast<double>(integer(object));
  }

  bool flag(py::handle object) {
    plain_ &= PyBool_Check(object.ptr());
    return object.ptr() == Py_True;
  }

  std::pair<OptionalTensor, double> coefficient(py::handle object) {
    if (!PyFloat_Check(object.ptr()) && is_plain_tensor(object)) return {tensor(object), 0.0};
    return {std::nullopt, number(object)};
  }

 private:
  // A trace should hold standard ops only.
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

inline py::object result_of(const Stack& stack) {
  PyObject* y = THPVariable_Wrap(stack[0].toTensor());
  if (!y) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(y);
}

}  // namespace tanhexp
