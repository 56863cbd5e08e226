// A call's per-channel side: the values that its passes read, and the tensors that take their totals.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/OpMathType.h>
#include <ATen/ops/empty.h>

#include "arguments.h"
#include "layout.h"

namespace tanhexp {

// `t` has one dimension, or is contiguous.
inline int64_t channel_step(const Tensor& t) { return t.dim() == 1 ? t.stride(0) : 1; }

inline ChannelOutput output_to(const Tensor& t) {
  return {t.mutable_data_ptr(), channel_step(t), dtype_of(t)};
}

class Channels {
 public:
  Channels(const Tensor& x, int64_t dim) : x_(x), dim_(dim) {}

  // The kernels read `t` where it lies, in its own dtype, so `t` must outlive the passes.
  ChannelValue value(const OptionalTensor& t, double number_if_absent = 0) {
    if (!present(t)) return ChannelValue::constant(number_if_absent);
    require_storage(*t);
    // An in-place kernel must not overwrite values that it has yet to read.
    const bool copy = t->is_alias_of(x_) || (t->dim() > 1 && !t->is_contiguous());
    const Tensor& values = copy ? copies_.emplace_back(t->clone(at::MemoryFormat::Contiguous)) : *t;
    const bool is_shared = t->numel() == 1;
    if (!is_shared) span_channels();
    return ChannelValue::in_memory(values.const_data_ptr(), is_shared ? 0 : channel_step(values),
                                   dtype_of(values));
  }

  void span_channels() { axes_.channel_dim = dim_; }
  void span_samples(int64_t group_size = 1) { axes_.per_sample = true, axes_.group_size = group_size; }

  // Ask for what follows only after every value(), which settles how many channels there are.
  Axes axes() const { return axes_; }
  int64_t count() const { return axes_.channel_dim ? x_.size(dim_) : 1; }
  int64_t samples() const { return axes_.per_sample ? x_.size(0) : 1; }

  const Tensor& x() const { return x_; }
  at::ScalarType arithmetic_type() const { return at::toOpMathType(x_.scalar_type()); }

  // No pass runs over an empty x, so its results start as zeros.
  Tensor allocate(at::IntArrayRef sizes, at::ScalarType type) const {
    Tensor result =
        x_.is_cpu() ? Tensor(at::detail::empty_cpu(sizes, type)) : at::empty(sizes, x_.options().dtype(type));
    return x_.numel() == 0 ? result.zero_() : result;
  }

  // Has the dimensions `leading`, then the samples if they have totals of their own, then the channels.
  Tensor allocate_totals(at::DimVector leading = {}) const {
    if (axes_.per_sample) leading.push_back(samples());
    leading.push_back(count());
    return allocate(leading, arithmetic_type());
  }

 private:
  const Tensor& x_;
  int64_t dim_;
  Axes axes_;
  std::vector<Tensor> copies_;
};

}  // namespace tanhexp
