// The kernels and their launch logic for one dtype, built as csrc/cuda/*.cu builds them.

#include "cuda/launch.h"

void tanhexp::cuda::RUN(const AnyPass& pass, const Problem& problem, const Context& context) {
  run_in<FORMAT>(pass, problem, context);
}
