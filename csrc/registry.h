// How each file in ops/ tells the dispatcher and Python about its ops. Their schemas are defined in _ops/.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <pybind11/pybind11.h>
#include <torch/library.h>

namespace tanhexp {

#ifdef TANHEXP_WITH_CUDA
constexpr bool kWithCuda = true;
#else
constexpr bool kWithCuda = false;
#endif

inline c10::OperatorHandle find_op(const std::string& name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(("tanhexp_cuda::" + name).c_str(), "");
}

// What autograd does with an op.
enum class Autograd {
  kRecord,         // Saves its arguments for NAME_backward.
  kRecordInPlace,  // The same for NAME_, which overwrites its first argument.
  kUseComposite,   // Runs NAME_composite whenever the result must be differentiable.
  kIgnore,         // Treats its results as constants.
};

// Takes the arguments of an in-place op. Does the op, and in the same pass over memory makes a copy of the
// first argument as it was, which it returns.
using CopyingKernel = at::Tensor (*)(at::ArrayRef<c10::IValue> arguments);

torch::CppFunction autograd_kernel(const std::string& name, Autograd treatment, CopyingKernel copying);

class Registry {
 public:
  explicit Registry(pybind11::module_ module) : module_(std::move(module)) {}

  template <class Kernel>
  void op(const char* name, Autograd treatment, Kernel kernel, CopyingKernel copying = nullptr) {
    library<c10::DispatchKey::CPU>().impl(name, kernel);
    if (kWithCuda) library<c10::DispatchKey::CUDA>().impl(name, kernel);
    library<c10::DispatchKey::Autograd>().impl(name, autograd_kernel(name, treatment, copying));
  }

  // A function of the extension module, as entry.h describes.
  template <class Function>
  void entry(const char* name, Function function) {
    module_.def(name, function);
  }

 private:
  template <c10::DispatchKey kKey>
  static torch::Library& library() {
    static torch::Library library(torch::Library::IMPL, "tanhexp_cuda", kKey, __FILE__, __LINE__);
    return library;
  }

  pybind11::module_ module_;
};

// Each op's file holds one Registration, whose function runs when the extension is imported.
struct Registration {
  using Function = void (*)(Registry&);

  explicit Registration(Function function) { all().push_back(function); }

  static std::vector<Function>& all() {
    static std::vector<Function> functions;
    return functions;
  }
};

}  // namespace tanhexp
