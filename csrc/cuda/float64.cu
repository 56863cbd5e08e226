#include "cuda/launch.h"

void tanhexp::cuda::run_float64(const Problem& problem, const Context& context) {
  run_in<WideFormat<double>>(problem, context);
}
