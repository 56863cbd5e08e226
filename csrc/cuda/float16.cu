#include "cuda/launch.h"

void tanhexp::cuda::run_float16(const Problem& problem, const Context& context) {
  run_in<HalfFormat<Float16>>(problem, context);
}
