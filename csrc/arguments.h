// The tests of validity that the ops share. The messages for users are in _ops/checks.py.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace tanhexp {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

// The dispatcher may pass an absent tensor as an undefined one.
inline bool present(const OptionalTensor& t) { return t.has_value() && t->defined(); }

inline bool is_floating_array(const Tensor& t) {
  const at::ScalarType type = t.scalar_type();
  return (type == at::kFloat || type == at::kBFloat16 || type == at::kHalf || type == at::kDouble) &&
         t.layout() == at::kStrided && !t.is_nested();
}

inline bool goes_with(const Tensor& t, const Tensor& x) {
  return is_floating_array(t) && t.device() == x.device();
}

// The size of `dim`, or -1, which no tensor's length matches.
inline int64_t channels_along(const Tensor& x, int64_t dim) {
  return -x.dim() <= dim && dim < x.dim() ? x.size(dim) : -1;
}

inline bool valid_per_channel(const OptionalTensor& t, const Tensor& x, int64_t channels) {
  return !present(t) || (goes_with(*t, x) && t->dim() == 1 && t->size(0) == channels);
}

inline bool valid_coefficient(const OptionalTensor& t, const Tensor& x, int64_t channels) {
  return valid_per_channel(t, x, channels) || (goes_with(*t, x) && t->numel() == 1);
}

inline bool valid_full_size(const OptionalTensor& t, const Tensor& x) {
  return !present(t) || (goes_with(*t, x) && t->scalar_type() == x.scalar_type() && t->sizes() == x.sizes());
}

// alpha and a as an op receives them. A number counts where its tensor is absent.
struct AlphaAndA {
  const OptionalTensor &alpha, &a;
  double alpha_value, a_value;

  bool fit(const Tensor& x, int64_t channels) const {
    return valid_coefficient(alpha, x, channels) && valid_coefficient(a, x, channels);
  }
};

inline void require(bool valid) {
  TORCH_CHECK_VALUE(valid, "tanhexp_cuda: the op's tensors disagree in dtype, device or shape. ",
                    "The public functions say which one, and what was expected.");
}

// FSDP frees the storage under its parameters. The address of a view with an offset is not null even then.
inline void require_storage(const Tensor& t) {
  TORCH_CHECK(t.unsafeGetTensorImpl()->storage_initialized(), "tanhexp_cuda: a tensor's storage was freed");
}

}  // namespace tanhexp
