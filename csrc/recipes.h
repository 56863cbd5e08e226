// Tells `recompute_activations()` how a result was made. recompute/hooks.py is the other side.
#pragma once

#include <ATen/SavedTensorHooks.h>
#include <pybind11/pybind11.h>
#include <torch/csrc/autograd/python_variable.h>

namespace tanhexp {

inline pybind11::object to_python(const c10::IValue& value) {
  if (value.isBool()) return pybind11::bool_(value.toBool());
  if (value.isInt()) return pybind11::int_(value.toInt());
  if (value.isDouble()) return pybind11::float_(value.toDouble());
  if (value.isNone()) return pybind11::none();
  PyObject* tensor = THPVariable_Wrap(value.toTensor());
  if (!tensor) throw pybind11::error_already_set();
  return pybind11::reinterpret_steal<pybind11::object>(tensor);
}

inline bool has_saved_tensor_hooks() { return !at::SavedTensorDefaultHooks::get_tls_state().stack.empty(); }

// Calls the `add_tanhexp_recipe` method of the innermost pack hook, if there is such a hook and method.
// The node of `result` must already have saved every tensor among the arguments.
inline void offer_recipe(const std::string& op, const at::Tensor& result,
                         at::ArrayRef<c10::IValue> arguments) {
  const auto hooks = at::SavedTensorDefaultHooks::get_hooks();
  if (!hooks) return;
  const pybind11::gil_scoped_acquire gil;
  const pybind11::handle pack = hooks->first.ptr(&hooks->first.pyinterpreter());
  const pybind11::object add_recipe = pybind11::getattr(pack, "add_tanhexp_recipe", pybind11::none());
  if (add_recipe.is_none()) return;
  pybind11::list flat;
  for (const c10::IValue& argument : arguments) flat.append(to_python(argument));
  add_recipe(op, to_python(result), flat);
}

}  // namespace tanhexp
