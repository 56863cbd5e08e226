// Sees tensors of any strides as a Geometry, and runs a Problem over them.
#pragma once

#include <c10/util/ArrayRef.h>

#include "arguments.h"
#include "geometry.h"

namespace tanhexp {

// Fills in the problem's dtype, geometry and operands, and runs it on the tensors' device. The tensors
// share one shape and dtype; an undefined output is not written. Only a tensor that is neither dense
// nor evenly spaced rows, in the dimension order of the first output, goes through a copy.
void run_pass(Problem problem, std::optional<int64_t> channel_dim, at::TensorList inputs,
              at::TensorList outputs);

void run_on_cpu(const Problem& problem);
void run_on_cuda(const Problem& problem, at::Device device);

}  // namespace tanhexp
