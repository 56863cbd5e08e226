// Which arguments the kernels take. The messages for those they do not are in _checks.py.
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

inline bool valid_tanhexp(const Tensor& x, const OptionalTensor& alpha, const OptionalTensor& a,
                          const OptionalTensor& bias, int64_t dim) {
  if (!is_floating_array(x)) return false;
  const int64_t channels = channels_along(x, dim);
  return valid_coefficient(alpha, x, channels) && valid_coefficient(a, x, channels) &&
         valid_per_channel(bias, x, channels);
}

inline bool valid_glu(const Tensor& gate, const OptionalTensor& alpha, const OptionalTensor& a,
                      const OptionalTensor& up) {
  if (!is_floating_array(gate)) return false;
  const int64_t last = channels_along(gate, -1), channels = present(up) ? last : last / 2;
  return (present(up) ? valid_full_size(up, gate) : last % 2 == 0) &&
         valid_coefficient(alpha, gate, channels) && valid_coefficient(a, gate, channels);
}

inline bool valid_statistics(const Tensor& x, const OptionalTensor& mean, const OptionalTensor& var) {
  return is_floating_array(x) && x.dim() >= 2 && present(mean) == present(var) &&
         valid_per_channel(mean, x, x.size(1)) && valid_per_channel(var, x, x.size(1));
}

inline bool has_variance(const Tensor& x) { return x.numel() == 0 || x.numel() > x.size(1); }

inline bool valid_batch_norm(const Tensor& x, const OptionalTensor& alpha, const OptionalTensor& a,
                             const OptionalTensor& weight, const OptionalTensor& bias,
                             const OptionalTensor& residual, const OptionalTensor& mean,
                             const OptionalTensor& var) {
  return valid_statistics(x, mean, var) && valid_tanhexp(x, alpha, a, bias, 1) &&
         valid_per_channel(weight, x, x.size(1)) && valid_full_size(residual, x);
}

}  // namespace tanhexp
