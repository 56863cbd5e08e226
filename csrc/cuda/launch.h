// Chooses the kernel for a problem.
#pragma once

#include "cuda/columns.h"
#include "cuda/flat.h"
#include "cuda/planes.h"

namespace tanhexp::cuda {

// Planes needs runs long enough that few packs are ragged. Columns needs enough rows to spread the cost
// of each column's values; with too few, its partial sums would also be as large as the input.
inline bool suits_planes(const Geometry& shape, bool has_sums) {
  return shape.channels == 1 || shape.inner >= (shape.outer >= 16 ? 1024 : has_sums ? 8 : 128);
}

template <class Format>
void run_in(const Problem& problem, const Context& context) {
  visit_pass(problem, [&](auto pass) {
    using Pass = decltype(pass);
    if constexpr (Pass::kSums == 0 && Pass::kValues == Activation<Plain>::kValues) {
      const Geometry& shape = problem.geometry;
      if (shape.outer == 1 && shape.channels == 1) return launch_flat<Pass, Format>(problem, context);
    }
    suits_planes(problem.geometry, Pass::kSums > 0) ? launch_planes<Pass, Format>(problem, context)
                                                    : launch_columns<Pass, Format>(problem, context);
  });
}

}  // namespace tanhexp::cuda
