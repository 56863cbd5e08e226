#include "cuda/launch.h"

void tanhexp::cuda::run_float32(const Problem& problem, const Context& context) {
  run_in<WideFormat<float>>(problem, context);
}
