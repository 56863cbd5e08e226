// Chooses the kernel for a problem.
#pragma once

#include "cuda/columns.h"
#include "cuda/flat.h"
#include "cuda/planes.h"

namespace tanhexp::cuda {

// Planes needs runs long enough that few packs are ragged. Columns needs enough rows to spread the cost
// of each column's values; with too few, its partial sums would also be as large as the input.
inline bool suits_planes(const Geometry& shape, bool has_sums) {
  const int64_t shortest = shape.outer >= 16 ? 1024 : !has_sums ? 128 : shape.outer > 8 ? 8 : 2;
  return shape.channels == 1 || shape.inner >= shortest;
}

// Rows with gaps, such as a packed gate's halves, may start at another alignment in each tensor, which
// columns copes with better. With few or very long rows, its partial sums would cost more than it saves.
template <class Pass, class Format>
bool has_many_misaligned_rows(const Problem& problem) {
  const Geometry& shape = problem.geometry;
  const auto misaligned = [&](const Operand& t) {
    return t.data && (t.pitch - shape.width()) % Planes<Format>::kLanes != 0;
  };
  const int64_t fewest_rows = Pass::kSums > 0 && shape.channels == 1 ? 256 : 16;
  return shape.outer >= fewest_rows && shape.inner <= 1 << 16 && any_operand<Pass>(problem, misaligned);
}

template <class Format>
void run_in(const Problem& problem, const Context& context) {
  visit_pass(problem, [&](auto pass) {
    using Pass = decltype(pass);
    if constexpr (Pass::kSums == 0 && Pass::kValues == Activation<Plain>::kValues) {
      const Geometry& shape = problem.geometry;
      if (shape.outer == 1 && shape.channels == 1) return launch_flat<Pass, Format>(problem, context);
    }
    if (suits_planes(problem.geometry, Pass::kSums > 0) && !has_many_misaligned_rows<Pass, Format>(problem)) {
      launch_planes<Pass, Format>(problem, context);
    } else {
      launch_columns<Pass, Format>(problem, context);
    }
  });
}

}  // namespace tanhexp::cuda
