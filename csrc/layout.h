// Sees tensors of any strides as a Geometry, and runs a pass over them.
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
};

using Totals = std::array<void*, kMaxSums>;

// Runs a pass on the tensors' device. The tensors share one shape and dtype; an undefined output is not
// written. Only a tensor that is neither dense nor evenly spaced rows, in the dimension order of the first
// output, goes through a copy.
void run_pass(const AnyPass& pass, Axes axes, at::TensorList inputs, at::TensorList outputs,
              const Totals& totals = {});

inline const KernelTraits& traits_of(const Tensor& x) { return x.is_cpu() ? kCpuTraits : kCudaTraits; }

void run_on_cpu(const AnyPass& pass, const Problem& problem);
void run_on_cuda(const AnyPass& pass, const Problem& problem, at::Device device);

}  // namespace tanhexp
