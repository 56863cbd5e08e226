// Sees tensors of any strides as a Geometry, and runs a pass over such tensors.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <optional>

#include "kernel_traits.h"
#include "ops/list.h"

namespace tanhexp {

using at::Tensor;

// Which dimensions a pass's values and sums vary along.
struct Axes {
  std::optional<int64_t> channel_dim;
  bool per_sample = false;  // The samples are dimension 0.
  int64_t group_size = 1;
};

using Totals = std::array<Total, kMaxSums>;

// Runs a pass on the tensors' device. The tensors share one shape and dtype; an undefined output is not
// written. Only a tensor that is neither dense nor evenly spaced rows, in the dimension order of the first
// output, goes through a copy.
void run_pass(const AnyPass& pass, Axes axes, at::TensorList inputs, at::TensorList outputs,
              const Totals& totals = {});

void run_folds(const Folds& folds, at::Device device);

DType dtype_of(const Tensor& t);

inline const KernelTraits& traits_of(const Tensor& x) { return x.is_cpu() ? kCpuTraits : kCudaTraits; }

void run_on_cpu(const AnyPass& pass, const Problem& problem);
void fold_on_cpu(const Folds& folds);
void run_on_cuda(const AnyPass& pass, const Problem& problem, at::Device device);
void fold_on_cuda(const Folds& folds, at::Device device);

}  // namespace tanhexp
