#include "cuda/launch.h"

void tanhexp::cuda::run_float32(const AnyPass& pass, const Problem& problem, const Context& context) {
  run_in<WideFormat<float>>(pass, problem, context);
}

void tanhexp::cuda::run_float32(const Folds& folds, const Context& context) {
  launch_folds<float>(folds, context);
}

const void* tanhexp::cuda::any_kernel() {
  return reinterpret_cast<const void*>(flat_kernel<Forward<Plain>, WideFormat<float>>);
}
