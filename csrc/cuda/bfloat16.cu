#include "cuda/launch.h"

void tanhexp::cuda::run_bfloat16(const Problem& problem, const Context& context) {
  run_in<HalfFormat<BFloat16>>(problem, context);
}
