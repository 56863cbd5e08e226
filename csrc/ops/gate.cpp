// glu: D(order)(x) * up, where D(n) is the n-th derivative of f. The backward is made of the same op at the
// next order, so higher derivatives and forward mode stay on the kernels.

#include "entry.h"
#include "op_call.h"

namespace tanhexp::gate {
namespace {

// With no `up`, x is packed: the two halves of its last dimension are the gate and up.
bool is_valid(const Tensor& x, const AlphaAndA& coefficients, const OptionalTensor& up, int64_t dim) {
  if (!is_floating_array(x)) return false;
  const int64_t size = channels_along(x, dim);
  return present(up) ? valid_full_size(up, x) && coefficients.fit(x, size)
                     : dim == -1 && size % 2 == 0 && coefficients.fit(x, size / 2);
}

using Halves = std::array<Tensor, 2>;

Halves halves(const Tensor& packed) {
  if (!packed.defined()) return {};
  at::DimVector sizes(packed.sizes());
  const int64_t second = (sizes.back() /= 2) * packed.stride(-1);
  return {packed.as_strided(sizes, packed.strides()),
          packed.as_strided(sizes, packed.strides(), packed.storage_offset() + second)};
}

// Calls `visitor` with the Gate of an order that has a backward pass.
template <class Visitor>
auto with_gate(int64_t order, const Visitor& visitor) {
  require(0 <= order && order < kHighestOrder);
  return order == 0 ? visitor(Gate<0>{}) : order == 1 ? visitor(Gate<1>{}) : visitor(Gate<2>{});
}

Tensor forward(const Tensor& x, const OptionalTensor& alpha, const OptionalTensor& a,
               const OptionalTensor& up, double alpha_value, double a_value, int64_t dim, int64_t order) {
  const AlphaAndA coefficients{alpha, a, alpha_value, a_value};
  require(is_valid(x, coefficients, up, dim) && 0 <= order && order <= kHighestOrder);
  const Halves in = present(up) ? Halves{x, *up} : halves(x);
  Tensor y = allocate_like(in[0]);
  const FormulaCall call(in[0], dim, coefficients);
  if (order == 0) call.forward(Gate<0>{}, in, y);
  if (order == 1) run_pass(Backward<Plain, false>{{call.coefficients}}, call.channels.axes(), in, y);
  if (order == 2) call.forward(Gate<2>{}, in, y);
  if (order == 3) call.forward(Gate<3>{}, in, y);
  return y;
}

Gradients backward(const Tensor& grad, const Tensor& x, const OptionalTensor& alpha, const OptionalTensor& a,
                   const OptionalTensor& up, double alpha_value, double a_value, int64_t dim, int64_t order,
                   Wanted wanted) {
  if (order == kHighestOrder) {
    static const auto composite = find_op("glu_backward_composite");
    Stack stack{grad, x, alpha, a, up, alpha_value, a_value, dim, order, wanted};
    composite.callBoxed(stack);
    return stack[0].toTensorVector();
  }
  const AlphaAndA coefficients{alpha, a, alpha_value, a_value};
  require(is_valid(x, coefficients, up, dim));
  const Halves in = present(up) ? Halves{x, *up} : halves(x);
  require_gradient(grad, in[0], wanted, 4);
  const Tensor dx = allocate_like_if(wanted[0], x), dup = allocate_like_if(wanted[3] && present(up), x);
  const FormulaCall call(in[0], dim, coefficients);
  Sums sums(call.channels);
  const auto [dalpha, da] = with_gate(order, [&](auto fused) {
    return call.backward(fused, wanted, {in[0], in[1], grad}, present(up) ? Halves{dx, dup} : halves(dx),
                         sums);
  });
  return defined_only({dx, dalpha, da, dup});
}

// The gradients of alpha and a in the backward of D(order)(x) * up, for each sample along dimension 0, in
// shape (2, samples, channels). `up` may be absent at order 0. These gradients are an op of their own, so
// that autograd can differentiate them again, and vmap can give them for each example.
Tensor coefficient_gradients(const Tensor& x, const OptionalTensor& alpha, const OptionalTensor& a,
                             const Tensor& incoming, const OptionalTensor& up, double alpha_value,
                             double a_value, int64_t dim, int64_t order) {
  const AlphaAndA coefficients{alpha, a, alpha_value, a_value};
  require(is_valid(x, coefficients, incoming, dim) && valid_full_size(up, x) && (present(up) || order == 0) &&
          x.dim() > 0 && dim > 0);
  FormulaCall call(x, dim, coefficients);
  call.channels.span_samples();
  Tensor sums = call.channels.allocate_totals({2});
  const auto run = [&](auto fused, at::TensorList inputs) {
    run_pass(Backward<decltype(fused), true>{{call.coefficients}}, call.channels.axes(), inputs, {},
             {Total{sums[0].mutable_data_ptr()}, Total{sums[1].mutable_data_ptr()}});
  };
  present(up) ? with_gate(order, [&](auto fused) { run(fused, {x, *up, incoming}); })
              : run(Plain{}, {x, incoming});
  return sums;
}

py::object entry(py::handle x_, py::handle alpha_, py::handle a_, py::handle up_) {
  HANDLE_TH_ERRORS
  static const auto op = find_op("glu");
  Parser parse;
  const Tensor x = parse.input(x_);
  const auto [alpha, alpha_value] = parse.coefficient(alpha_);
  const auto [a, a_value] = parse.coefficient(a_);
  const OptionalTensor up = parse.tensor(up_);
  constexpr int64_t kDim = -1, kOrder = 0;
  if (!parse.plain() || !is_valid(x, {alpha, a, alpha_value, a_value}, up, kDim)) return py::none();
  return result_of(call(op, x, alpha, a, up, alpha_value, a_value, kDim, kOrder));
  END_HANDLE_TH_ERRORS_PYBIND
}

const Registration registration([](Registry& registry) {
  registry.op("glu", Autograd::kRecord, TORCH_FN(forward));
  registry.op("glu_backward", Autograd::kUseComposite, TORCH_FN(backward));
  registry.op("coefficient_gradients", Autograd::kRecord, TORCH_FN(coefficient_gradients));
  registry.entry("glu", &entry);
});

}  // namespace
}  // namespace tanhexp::gate
