// Chooses the kernel for a problem.
#pragma once

#include "cuda/columns.h"
#include "cuda/planes.h"

namespace tanhexp::cuda {

// Columns needs many rows to spread the cost of each column's values and sums; planes needs runs
// long enough that few packs are ragged.
inline bool suits_planes(const Geometry& shape) {
#ifdef TUNE_PLANES
  if (getenv("PLANES")) return shape.channels == 1 || shape.inner >= atoi(getenv("PLANES"));
#endif
  return shape.channels == 1 || shape.inner >= 1024 || (shape.inner >= 8 && shape.outer < 16);
}

template <class Format>
void run_in(const Problem& problem, const Context& context) {
  visit_pass(problem, [&](auto pass) {
    using Pass = decltype(pass);
    suits_planes(problem.geometry) ? launch_planes<Pass, Format>(problem, context)
                                   : launch_columns<Pass, Format>(problem, context);
  });
}

}  // namespace tanhexp::cuda
