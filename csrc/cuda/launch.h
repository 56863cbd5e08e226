// Chooses the kernel for a problem.
#pragma once

#include "cuda/columns.h"
#include "cuda/flat.h"
#include "cuda/planes.h"

namespace tanhexp::cuda {

// Columns needs many rows to spread the cost of each column's values and sums; planes needs runs
// long enough that few packs are ragged.
inline bool suits_planes(const Geometry& shape) {
  return shape.channels == 1 || shape.inner >= 1024 || (shape.inner >= 8 && shape.outer < 16);
}

template <class Format>
void run_in(const Problem& problem, const Context& context) {
  visit_pass(problem, [&](auto pass) {
    using Pass = decltype(pass);
    if constexpr (Pass::kSums == 0 && Pass::kValues == Activation<Plain>::kValues) {
      const Geometry& shape = problem.geometry;
      if (shape.outer == 1 && shape.channels == 1) return launch_flat<Pass, Format>(problem, context);
    }
    suits_planes(problem.geometry) ? launch_planes<Pass, Format>(problem, context)
                                   : launch_columns<Pass, Format>(problem, context);
  });
}

}  // namespace tanhexp::cuda
