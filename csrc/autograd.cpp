// Autograd for every op, by the calling convention that _ops.py describes. First derivatives go to
// the kernels; forward mode and higher derivatives go to the reference, which autograd can see through.

#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "find_op.h"

namespace tanhexp {

using at::Tensor;
using c10::IValue;
using c10::OperatorHandle;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using torch::jit::Stack;

namespace {

enum Family : int64_t { kTanhExp, kGlu, kBatchNorm };
constexpr const char* kFamilyNames[] = {"tanhexp", "glu", "batch_norm"};

const OperatorHandle& backward_op(int64_t family) {
  static const std::vector<OperatorHandle> ops = [] {
    std::vector<OperatorHandle> found;
    for (const std::string name : kFamilyNames)
      found.push_back(find_op("tanhexp_cuda::" + name + "_backward"));
    return found;
  }();
  return ops[family];
}

bool is_present(const IValue& argument) { return argument.isTensor() && argument.toTensor().defined(); }

// One call of an op, whose arguments are on top of the stack.
struct OpCall {
  const OperatorHandle& op;
  c10::DispatchKeySet keys;
  Stack& stack;

  at::ArrayRef<IValue> arguments() const { return torch::jit::last(stack, op.schema().arguments().size()); }

  template <class Predicate>
  bool any_tensor(const Predicate& predicate) const {
    const at::ArrayRef<IValue> all = arguments();
    return std::any_of(all.begin(), all.end(), [&](const IValue& argument) {
      return is_present(argument) && predicate(argument.toTensor());
    });
  }

  bool has_tangent() const {
    return any_tensor([](const Tensor& t) { return t._fw_grad(/*level=*/0).defined(); });
  }

  bool needs_graph() const {
    return at::GradMode::is_enabled() && any_tensor(std::mem_fn(&Tensor::requires_grad));
  }

  void run_reference() const { find_op(op.schema().name() + "_reference").callBoxed(stack); }

  void run_kernel() const {
    at::AutoDispatchBelowADInplaceOrView guard;
    op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, &stack);
  }
};

}  // namespace

struct TanhExp : torch::autograd::Function<TanhExp> {
  // What backward needs besides the tensors: the family, how many tensor arguments the op has, a bit for
  // each that is present, and then the other arguments. Numbers only, as compiled autograd hashes them.
  enum Outline { kFamily, kSlots, kPresent, kFirstNumber };

  struct Overwrite {
    Tensor original;  // x, cloned outside, so that it has the history that a second derivative needs.
    AutogradContext* context = nullptr;
  };

  // `tensors` are the arguments that are present.
  static Tensor forward(AutogradContext* context, at::TensorList tensors, const OpCall* call, Family family,
                        Overwrite* overwrite) {
    const at::ArrayRef<IValue> arguments = call->arguments();
    int64_t slots = 0, present = 0;
    for (; arguments[slots].isTensor() || arguments[slots].isNone(); ++slots) {
      present |= int64_t{is_present(arguments[slots])} << slots;
    }
    std::vector<IValue> outline;
    outline.reserve(kFirstNumber + arguments.size() - slots);
    for (const int64_t field : {int64_t{family}, slots, present}) outline.emplace_back(field);
    outline.insert(outline.end(), arguments.begin() + slots, arguments.end());
    context->saved_data["outline"] = c10::ivalue::Tuple::create(std::move(outline));

    variable_list saved = tensors.vec();
    if (overwrite) saved[0] = overwrite->original;
    context->save_for_backward(std::move(saved));

    call->run_kernel();
    if (!overwrite) return torch::jit::pop(call->stack).toTensor();
    context->mark_dirty({tensors[0]});
    overwrite->context = context;
    return tensors[0];
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    const auto& outline = context->saved_data["outline"].toTupleRef().elements();
    variable_list saved = context->get_saved_variables();
    const int64_t slots = outline[kSlots].toInt(), present = outline[kPresent].toInt();
    Stack stack;
    stack.reserve(slots + outline.size());
    stack.emplace_back(std::move(grads[0]));
    c10::List<bool> wanted;
    wanted.reserve(slots);
    // needs_input_grad counts only the tensors that are present.
    for (int64_t slot = 0, edge = 0; slot < slots; ++slot) {
      const bool is_saved = present >> slot & 1;
      wanted.push_back(is_saved && context->needs_input_grad(edge));
      if (is_saved) {
        stack.emplace_back(std::move(saved[edge++]));
      } else {
        stack.emplace_back();
      }
    }
    stack.insert(stack.end(), outline.begin() + kFirstNumber, outline.end());
    stack.emplace_back(std::move(wanted));
    backward_op(outline[kFamily].toInt()).callBoxed(stack);

    const at::ArrayRef<IValue> computed = stack.back().toListRef();
    variable_list gradients(saved.size() + 3);  // One for each of forward's arguments.
    for (size_t i = 0, next = 0; i < saved.size(); ++i) {
      if (context->needs_input_grad(i)) gradients[i] = computed.at(next++).toTensor();
    }
    return gradients;
  }
};

namespace {

// The Function checks x and saves the parameters only after the kernel has run, which is too late.
void prepare_to_overwrite(const OpCall& call) {
  const auto first = call.stack.end() - call.arguments().size();
  const Tensor& x = first->toTensor();
  torch::autograd::check_inplace(x, /*requires_grad=*/true);
  for (auto argument = first + 1; argument != call.stack.end(); ++argument) {
    if (!is_present(*argument)) continue;
    const Tensor& parameter = argument->toTensor();
    if (parameter.is_alias_of(x) || parameter.is_inference()) *argument = parameter.clone();
  }
}

template <Family kOp, bool kInplace = false>
void forward_kernel(const OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const OpCall call{op, keys, *stack};
  if (call.has_tangent()) return call.run_reference();
  if (!call.needs_graph()) return call.run_kernel();

  if (kOp == kBatchNorm) {
    const bool training = stack->back().toBool();
    for (const auto statistic : {stack->end() - 6, stack->end() - 5}) {
      TORCH_CHECK_VALUE(!statistic->toTensor().requires_grad(), "mean and var must not require grad");
      // Running statistics may be updated before backward, and no version counter would tell.
      if (!training) *statistic = statistic->toTensor().clone();
    }
  }
  if (kInplace) prepare_to_overwrite(call);
  c10::SmallVector<Tensor, 8> present;
  for (const IValue& argument : call.arguments()) {
    if (is_present(argument)) present.push_back(argument.toTensor());
  }
  const at::TensorList tensors = present;
  if (kInplace) {
    TanhExp::Overwrite overwrite{tensors[0].clone()};
    TanhExp::apply(tensors, &call, kOp, &overwrite);
    // The mark has been used, and compiled autograd refuses one left over.
    overwrite.context->mark_dirty({});
  } else {
    Tensor y = TanhExp::apply(tensors, &call, kOp, static_cast<TanhExp::Overwrite*>(nullptr));
    stack->emplace_back(std::move(y));
  }
}

void backward_kernel(const OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const OpCall call{op, keys, *stack};
  call.needs_graph() || call.has_tangent() ? call.run_reference() : call.run_kernel();
}

void constant_kernel(const OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  OpCall{op, keys, *stack}.run_kernel();
}

TORCH_LIBRARY_IMPL(tanhexp_cuda, Autograd, library) {
  using torch::CppFunction;
  library.impl("tanhexp", CppFunction::makeFromBoxedFunction<forward_kernel<kTanhExp>>());
  library.impl("tanhexp_", CppFunction::makeFromBoxedFunction<forward_kernel<kTanhExp, true>>());
  library.impl("glu", CppFunction::makeFromBoxedFunction<forward_kernel<kGlu>>());
  library.impl("batch_norm", CppFunction::makeFromBoxedFunction<forward_kernel<kBatchNorm>>());
  library.impl("batch_moments", CppFunction::makeFromBoxedFunction<constant_kernel>());
  for (const std::string name : kFamilyNames) {
    library.impl((name + "_backward").c_str(), CppFunction::makeFromBoxedFunction<backward_kernel>());
  }
}

}  // namespace
}  // namespace tanhexp
