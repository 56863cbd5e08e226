// Autograd for every op, by the calling convention that _ops/description.py gives. First derivatives go to
// the op's backward kernel. For higher ones, and for forward mode, Python composes differentiable ops.

#include <ATen/FuncTorchTLS.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/custom_function.h>

#include <deque>
#include <mutex>

#include "recipes.h"
#include "registry.h"

namespace tanhexp {

using at::Tensor;
using c10::IValue;
using c10::OperatorHandle;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using torch::jit::Stack;

namespace {

// An op that is looked up at its first use, since Python defines the schemas after this module is loaded.
class LazyOp {
 public:
  explicit LazyOp(const std::string& name) : name_("tanhexp_cuda::" + name) {}

  const std::optional<OperatorHandle>& find() {
    std::call_once(once_, [this] { op_ = c10::Dispatcher::singleton().findSchema({name_, ""}); });
    return op_;
  }

  void operator()(Stack& stack) { find().value().callBoxed(stack); }

 private:
  std::string name_;
  std::once_flag once_;
  std::optional<OperatorHandle> op_;
};

// A graph node names its backward op by an index into this list.
std::deque<LazyOp> backward_ops;

bool is_present(const IValue& argument) { return argument.isTensor() && argument.toTensor().defined(); }

bool has_tangent(const Tensor& t) { return t._fw_grad(/*level=*/0).defined(); }

Tensor primal_of(const Tensor& t) { return has_tangent(t) ? t._fw_primal(/*level=*/0) : t; }

template <class Predicate>
bool any_tensor(at::ArrayRef<IValue> arguments, const Predicate& predicate) {
  return std::any_of(arguments.begin(), arguments.end(), [&](const IValue& argument) {
    return is_present(argument) && predicate(argument.toTensor());
  });
}

// An op's tensors come before its other arguments.
int64_t count_tensor_arguments(at::ArrayRef<IValue> arguments) {
  int64_t count = 0;
  while (arguments[count].isTensor() || arguments[count].isNone()) ++count;
  return count;
}

// Whether nothing, such as a dispatch mode or a tensor subclass, stands between autograd and the kernel.
bool leads_to_kernel(c10::DispatchKeySet keys) {
  const c10::DispatchKey next = (keys & c10::after_ADInplaceOrView_keyset).highestPriorityTypeId();
  return next == c10::DispatchKey::CPU || next == c10::DispatchKey::CUDA;
}

// torch.func refuses a C++ Function, because its forward would run at the wrong level. TanhExp::forward runs
// no op, so the transforms can be hidden from it. The transforms then treat our op as they do a native one.
class HideFuncTransforms {
 public:
  ~HideFuncTransforms() { at::functorch::functorchTLSAccessor() = std::move(state_); }

 private:
  std::unique_ptr<at::functorch::FuncTorchTLSBase> state_ = std::move(at::functorch::functorchTLSAccessor());
};

// What backward needs of a call.
struct SavedCall {
  // The outline holds the backward op's index, how many tensor arguments the op has, a bit for each that is
  // present, and then the other arguments. All are numbers, because compiled autograd hashes the outline.
  enum Outline { kBackwardOp, kTensorCount, kPresent, kFirstNumber };

  SavedCall(int64_t backward_op, at::ArrayRef<IValue> arguments) {
    const int64_t count = count_tensor_arguments(arguments);
    int64_t present = 0;
    tensors.reserve(count);
    for (int64_t i = 0; i < count; ++i) {
      if (!is_present(arguments[i])) continue;
      present |= int64_t{1} << i;
      tensors.push_back(arguments[i].toTensor());
    }
    outline.reserve(kFirstNumber + arguments.size() - count);
    for (const int64_t field : {backward_op, count, present}) outline.emplace_back(field);
    outline.insert(outline.end(), arguments.begin() + count, arguments.end());
  }

  variable_list tensors;  // The tensor arguments that are present.
  std::vector<IValue> outline;
  Tensor result;
  bool in_place = false;
  AutogradContext* context = nullptr;
};

}  // namespace

// Gives a result that the kernel has already computed its place in the graph.
struct TanhExp : torch::autograd::Function<TanhExp> {
  // Backward only calls a dispatcher op on what the context saved, so compiled autograd can trace it.
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* context, at::TensorList /*inputs*/, SavedCall* call) {
    context->saved_data["outline"] = c10::ivalue::Tuple::create(std::move(call->outline));
    context->save_for_backward(std::move(call->tensors));
    if (call->in_place) context->mark_dirty({call->result});
    call->context = context;
    return std::move(call->result);
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    const auto& outline = context->saved_data["outline"].toTupleRef().elements();
    variable_list saved = context->get_saved_variables();
    const int64_t count = outline[SavedCall::kTensorCount].toInt();
    const int64_t present = outline[SavedCall::kPresent].toInt();
    Stack stack;
    stack.reserve(count + outline.size());
    stack.emplace_back(std::move(grads[0]));
    c10::List<bool> wanted;
    wanted.reserve(count);
    // needs_input_grad counts only the tensors that are present.
    for (int64_t i = 0, edge = 0; i < count; ++i) {
      const bool is_saved = present >> i & 1;
      wanted.push_back(is_saved && context->needs_input_grad(edge));
      if (is_saved) {
        stack.emplace_back(std::move(saved[edge++]));
      } else {
        stack.emplace_back();
      }
    }
    stack.insert(stack.end(), outline.begin() + SavedCall::kFirstNumber, outline.end());
    stack.emplace_back(std::move(wanted));
    backward_ops[outline[SavedCall::kBackwardOp].toInt()](stack);

    const at::ArrayRef<IValue> computed = stack.back().toListRef();
    variable_list gradients(saved.size() + 1);  // One for each of forward's arguments.
    for (size_t i = 0, next = 0; i < saved.size(); ++i) {
      if (context->needs_input_grad(i)) gradients[i] = computed.at(next++).toTensor();
    }
    return gradients;
  }
};

namespace {

class AutogradKernel : public c10::OperatorKernel {
 public:
  AutogradKernel(const std::string& name, Autograd treatment, CopyingKernel copying)
      : treatment_(treatment),
        copying_(copying),
        out_of_place_name_(treatment == Autograd::kRecordInPlace ? name.substr(0, name.size() - 1) : name),
        backward_op_(backward_ops.size()),
        composite_(name + "_composite"),
        tangent_(name + "_tangent") {
    backward_ops.emplace_back(out_of_place_name_ + "_backward");
  }

  void operator()(const OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    const auto run_kernel = [&] {
      at::AutoDispatchBelowADInplaceOrView guard;
      op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
    };
    if (treatment_ == Autograd::kIgnore) return run_kernel();

    const size_t count = op.schema().arguments().size();
    const at::ArrayRef<IValue> arguments = torch::jit::last(*stack, count);
    const bool forward_mode = any_tensor(arguments, has_tangent);
    const bool needs_graph =
        at::GradMode::is_enabled() && any_tensor(arguments, std::mem_fn(&Tensor::requires_grad));
    if (!forward_mode && !needs_graph) return run_kernel();
    if (treatment_ == Autograd::kUseComposite || (forward_mode && !tangent_.find()))
      return composite_(*stack);
    if (treatment_ == Autograd::kRecordInPlace) return record_in_place(keys, *stack, count, run_kernel);

    SavedCall call(backward_op_, arguments);
    // The kernel pops its arguments.
    const Stack recipe = needs_graph && has_saved_tensor_hooks() ? arguments.vec() : Stack();
    const Tensor tangent = forward_mode ? tangent_of(arguments) : Tensor();
    run_kernel();
    Tensor y = torch::jit::pop(*stack).toTensor();
    if (needs_graph) {
      // A Function refuses inputs with tangents. The saved tensors keep theirs, for forward over backward.
      c10::SmallVector<Tensor, 8> inputs;
      for (const Tensor& t : call.tensors) inputs.push_back(forward_mode ? primal_of(t) : t);
      call.result = std::move(y);
      const HideFuncTransforms hidden;
      y = TanhExp::apply(at::TensorList(inputs), &call);
    }
    if (!recipe.empty()) offer_recipe(out_of_place_name_, y, recipe);
    if (forward_mode) y._set_fw_grad(tangent, /*level=*/0, /*is_inplace_op=*/false);
    stack->emplace_back(std::move(y));
  }

 private:
  Tensor tangent_of(at::ArrayRef<IValue> arguments) {
    c10::List<std::optional<Tensor>> tangents;
    Stack stack{tangents};
    stack.insert(stack.end(), arguments.begin(), arguments.end());
    for (int64_t i = 0; i < count_tensor_arguments(arguments); ++i) {
      const bool is_dual = is_present(arguments[i]) && has_tangent(arguments[i].toTensor());
      tangents.push_back(is_dual ? std::optional(arguments[i].toTensor()._fw_grad(0)) : std::nullopt);
      if (is_dual) stack[1 + i] = primal_of(arguments[i].toTensor());
    }
    tangent_(stack);
    return stack[0].toTensor();
  }

  template <class RunKernel>
  void record_in_place(c10::DispatchKeySet keys, Stack& stack, size_t count,
                       const RunKernel& run_kernel) const {
    // The Function would check x, and save the parameters, only after the kernel has overwritten them.
    const auto first = stack.end() - count;
    const Tensor x = first->toTensor();
    torch::autograd::check_inplace(x, /*requires_grad=*/true);
    for (auto argument = first + 1; argument != stack.end(); ++argument) {
      if (!is_present(*argument)) continue;
      const Tensor& parameter = argument->toTensor();
      if (parameter.is_alias_of(x) || parameter.is_inference()) *argument = parameter.clone();
    }
    Stack arguments(first, stack.end());
    SavedCall call(backward_op_, arguments);
    const variable_list inputs = call.tensors;
    // Backward needs x as it was, with the history that a second derivative follows.
    Tensor& old_x = call.tensors[0];
    if (copying_ && leads_to_kernel(keys)) {
      const auto history =
          x.requires_grad() ? torch::autograd::impl::gradient_edge(x) : torch::autograd::Edge();
      {
        const at::AutoDispatchBelowADInplaceOrView guard;
        old_x = copying_(arguments);
      }
      torch::jit::drop(stack, count);
      if (history.is_valid()) torch::autograd::impl::set_gradient_edge(old_x, history);
    } else {
      old_x = x.clone();
      run_kernel();
    }
    arguments[0] = old_x;
    call.result = x;
    call.in_place = true;
    TanhExp::apply(at::TensorList(inputs), &call);
    // The mark has been used, and compiled autograd refuses one left over.
    call.context->mark_dirty({});
    if (has_saved_tensor_hooks()) offer_recipe(out_of_place_name_, x, arguments);
  }

  Autograd treatment_;
  CopyingKernel copying_;
  std::string out_of_place_name_;
  int64_t backward_op_;
  LazyOp composite_, tangent_;
};

}  // namespace

torch::CppFunction autograd_kernel(const std::string& name, Autograd treatment, CopyingKernel copying) {
  return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<AutogradKernel>(name, treatment, copying));
}

}  // namespace tanhexp
