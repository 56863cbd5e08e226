#include "cuda/launch.h"

void tanhexp::cuda::run_float16(const AnyPass& pass, const Problem& problem, const Context& context) {
  run_in<HalfFormat<Float16>>(pass, problem, context);
}
