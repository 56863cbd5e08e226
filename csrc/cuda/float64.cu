#include "cuda/launch.h"

void tanhexp::cuda::run_float64(const AnyPass& pass, const Problem& problem, const Context& context) {
  run_in<WideFormat<double>>(pass, problem, context);
}

void tanhexp::cuda::run_float64(const Folds& folds, const Context& context) {
  launch_folds<double>(folds, context);
}
