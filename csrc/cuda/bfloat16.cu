#include "cuda/launch.h"

void tanhexp::cuda::run_bfloat16(const AnyPass& pass, const Problem& problem, const Context& context) {
  run_in<HalfFormat<BFloat16>>(pass, problem, context);
}
